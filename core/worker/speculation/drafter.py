from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from core.attention import Batch
from core.worker.graph_runner import GraphRunner
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler


@dataclass(frozen=True)
class Sampled:
    """The requests of a step that have a new token."""

    host_rows: list[int]
    rows: Tensor
    newest: Tensor
    """That token's position."""
    source: Tensor
    """Which of the batch's tokens it was predicted from."""


@dataclass(frozen=True)
class Step:
    """A step whose tokens have been sampled and written to their rows."""

    batch: Batch
    hidden: Tensor
    history: Tensor
    """The rows' tokens, as far as any of this step's requests reaches."""
    sampled: Sampled | None
    rows: RequestTable
    runner: GraphRunner
    sampler: Sampler


class Drafter(ABC):
    prior: float
    """The share of drafts to expect to be right, before any have been checked."""

    overhang = 0
    """How many tokens beyond its own a position's cache entry depends on."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.modules: list[nn.Module] = []
        """What runs once for each draft. With nothing here, drafting counts as free."""

    @abstractmethod
    def propose(self, step: Step, count: int) -> None:
        """Offer up to `count` drafts for each sampled row, through `RequestTable.offer`.

        Called after every step, on the device's stream.
        """
