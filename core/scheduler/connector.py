"""The scheduler's half of a KV connector, which extends the prefix cache beyond the device.

It runs on the engine's thread, between steps, and must never wait. It moves no bytes itself, but
sends jobs to the `WorkerConnector` on every rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from core.messages import EngineOutput
from core.scheduler.cache_view import CacheView, ConnectorRequest, Page

HasPage = Callable[[int, bytes], bool]
"""Given a cache group's number and a page's hash: whether a connector can load that page."""

OnReplies = Callable[[list[bytes]], None]
"""Takes every rank's reply to a job, in the order of the ranks."""


@dataclass(frozen=True)
class SchedulerContext:
    """What the engine gives the scheduler's half of a connector."""

    cache: CacheView
    submit: Callable[[bytes, OnReplies | None], None]
    """Sends a job to every rank. Jobs keep their order, and arrive before the next step. The
    function, if any, is called on the engine's thread once every rank has replied."""
    wake: Callable[[], None]
    """Has `poll` called soon, even in an idle engine. Any thread may call it."""


@dataclass(frozen=True, eq=False)
class Load:
    """Pages that are reserved on the device, for a connector to fill."""

    request: ConnectorRequest
    pages: Sequence[Page]
    finish: Callable[[Sequence[Page]], None]
    """Call this once, on the engine's thread, with the pages that every rank has filled. They join
    the prefix cache, and the request computes the rest. All stay reserved until then, even if the
    request is aborted, so a load needs a deadline well within `--step-timeout`."""


class SchedulerConnector:
    """The half of a KV connector that tells the scheduler which pages can be loaded, and decides
    which to keep. It runs between steps and must never wait. By default it does nothing."""

    @property
    def busy(self) -> bool:
        """Whether an engine with no requests should go on calling `poll`."""
        return False

    def poll(self) -> None:
        """Called before each step is scheduled, and after `wake`."""

    def added(self, request: ConnectorRequest) -> None:
        """A request has joined the waiting queue."""

    def ready(self, request: ConnectorRequest) -> bool:
        """Whether `match` can answer yet. If not, the request waits and others overtake it."""
        return True

    def match(self, request: ConnectorRequest) -> HasPage | None:
        """What it has for a waiting request, which may be asked in every step. The scheduler finds
        the longest prefix that those pages and the device's make together."""
        return None

    def will_load(self, pages: Sequence[Page]) -> None:
        """Names the pages of the next `load`, before `evicted` names those that made room."""

    def load(self, load: Load) -> None:
        """Start to fill pages that `match` offered. The request waits for it, but no step does."""
        load.finish([])

    def evicted(self, pages: Sequence[Page]) -> None:
        """These pages left the prefix cache, least recently used first. A job that is submitted
        now can still read them. Pages that were unlikely to be used again are left out."""

    def published(self, request: ConnectorRequest, start: int, stop: int) -> None:
        """A request's pages from number `start` up to `stop` have joined the prefix cache."""

    def finished(self, request: ConnectorRequest, output: EngineOutput | None) -> None:
        """A request has ended with this output, or with None if it was aborted. If it was running,
        it still holds its pages."""

    def stats(self) -> Mapping[str, int]:
        """Numbers for the metrics, by name. One whose name ends in `_total` is a counter."""
        return {}
