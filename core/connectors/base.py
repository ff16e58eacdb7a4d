"""The half of a KV connector that runs on every rank, and moves the bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from core.parallel.layout import Groups
from core.platforms import Platform
from core.scheduler.connector import SchedulerConnector, SchedulerContext
from core.settings import EngineSettings
from core.worker.cache_pages import CachePages


@dataclass(frozen=True)
class RankContext:
    """What a connector is told of its rank. The functions wait for the replica's other ranks, so
    all must call them alike, and only while they start."""

    settings: EngineSettings
    platform: Platform
    groups: Groups
    gather: Callable[[str, bytes], list[bytes]]
    """Given a new key and this rank's value, returns the value of every rank in the replica."""
    model_fingerprint: Callable[[], bytes]
    """A hash of the weights, and of each setting that changes the values in the cache. It does not
    depend on how the model is sharded. A local model's files are read in full, the first time."""
    layout_fingerprint: bytes
    """A hash of this rank's share of the model, its kernels, their layout of a page, and the code
    of Core and its plugins."""


class WorkerConnector(ABC):
    """The half of a KV connector that moves the bytes. A `ConnectorEntry` names it, and each rank
    has an instance."""

    def __init__(self, context: RankContext) -> None:
        """Runs before the weights load. Raise StartupError to refuse the settings."""
        self.context = context

    @abstractmethod
    def attach(self, pages: CachePages) -> bytes:
        """Take the cache, which now exists. Returns what `scheduler_half` needs to know of it."""

    @abstractmethod
    def scheduler_half(
        self, context: SchedulerContext, ranks: Sequence[bytes]
    ) -> SchedulerConnector:
        """On a leader, make the other half from what `attach` returned on it and its followers."""

    @abstractmethod
    def run(self, job: bytes, reply: Callable[[bytes], None]) -> None:
        """Start a job from the scheduler's half. The next step is not launched until this returns.

        If the job was submitted with a function for its replies, call `reply` once, on any thread.
        """

    def close(self) -> None:  # noqa: B027
        """Stop its threads. A rank in a process of its own is killed instead."""
