"""All the replicas of a model, behind the interface of one engine."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait

from core.engine.messages import Ready
from core.errors import EngineDeadError, StartupError
from core.frontend.supervision.launchers import open_launcher
from core.frontend.supervision.router import ReplicaRouter
from core.frontend.supervision.supervisor import Supervisor
from core.loading.source import ModelSource
from core.messages import EngineOutput, EngineRequest, SchedulerStats
from core.parallel.layout import ParallelLayout
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings


class ReplicaPool:
    """Routes requests among the replicas, each of which has a supervisor that keeps it running.

    A replica has one scheduler, or with DP attention one on each DP rank. The pool keeps no record
    of requests: each supervisor's journal has those of its replica.
    """

    def __init__(
        self,
        settings: EngineSettings,
        registry: Registry,
        platform: PlatformEntry,
        on_outputs: Callable[[list[EngineOutput]], None],
    ) -> None:
        """`on_outputs` is called from any thread. It gets an empty list when `failure` is set."""
        self.failure: str | None = None
        """Why the engine has stopped for good, if it has."""
        self.pages = self.kernel_fallbacks = 0
        self.pages_by_group: dict[str, int] = {}
        self._settings, self._on_outputs = settings, on_outputs
        self._launcher, self._closing = open_launcher(settings, platform), threading.Lock()
        layout, plugins = ParallelLayout.of(settings), registry.inventory()
        self._supervisors = [
            Supervisor(replica, settings, plugins, self._launcher, on_outputs, self._fail)
            for replica in range(layout.replicas)
        ]
        self._schedulers = [
            (supervisor, dp_rank)
            for supervisor in self._supervisors
            for dp_rank in range(layout.dp_ranks)
        ]

    @property
    def ready(self) -> bool:
        """Whether a new request would be served now, rather than after a restart."""
        return not self.failure and any(supervisor.ready for supervisor in self._supervisors)

    @property
    def restarts(self) -> int:
        return sum(supervisor.restarts for supervisor in self._supervisors)

    def request_counts(self) -> list[int]:
        """Return the number of requests that each scheduler has."""
        return [supervisor.journal.count(dp_rank) for supervisor, dp_rank in self._schedulers]

    def scheduler_stats(self) -> SchedulerStats:
        """Return the sum of the schedulers' latest reports."""
        reports = [stats for each in self._supervisors for stats in each.scheduler_stats]
        earlier = sum(supervisor.preemptions_before_restart for supervisor in self._supervisors)
        return SchedulerStats(
            sum(stats.running for stats in reports),
            sum(stats.held_pages for stats in reports),
            sum(stats.preemptions for stats in reports) + earlier,
            _sum_by_group(stats.held_by_group for stats in reports),
        )

    def check_health(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)

    def start(self, source: ModelSource) -> int:
        """Block until every replica is ready, and return the smallest of their max_model_len."""
        for supervisor in self._supervisors:
            supervisor.start(source)
        futures = [supervisor.started for supervisor in self._supervisors]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        replicas, settings = [future.result() for future in futures], self._settings
        _check_alike(replicas)
        caches = [supervisor.started.result() for supervisor, _ in self._schedulers]
        pages = [cache.pages for cache in caches]
        self.pages_by_group = _sum_by_group(cache.pages_by_group for cache in caches)
        self.pages, self.kernel_fallbacks = sum(pages), replicas[0].kernel_fallbacks
        self._router = ReplicaRouter(pages, settings.block_size, settings.enable_prefix_caching)
        return min(replica.max_model_len for replica in replicas)

    def add(self, requests: Iterable[EngineRequest]) -> None:
        ready = [supervisor.ready for supervisor, _ in self._schedulers]
        counts, routed = self.request_counts(), defaultdict(list)
        for request in requests:
            chosen = self._router.choose(request, counts, ready)
            counts[chosen] += 1
            supervisor, dp_rank = self._schedulers[chosen]
            routed[supervisor].append((request, dp_rank))
        for supervisor, assigned in routed.items():
            supervisor.journal.add(assigned)
            supervisor.wake()

    def abort(self, ids: list[int]) -> None:
        if not ids:
            return
        for supervisor in self._supervisors:
            supervisor.journal.abort(ids)
            supervisor.wake()

    def pause(self, ids: list[int], paused: bool) -> None:
        for supervisor in self._supervisors:
            supervisor.journal.pause(ids, paused)
            supervisor.wake()

    def close(self) -> None:
        self._fail("The engine was closed.")
        if self._closing.acquire(blocking=False):  # never released: only the first call closes
            for supervisor in self._supervisors:
                supervisor.close()
            self._launcher.close()

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._on_outputs([])


def _sum_by_group(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)


def _check_alike(replicas: list[Ready]) -> None:
    """An answer must not depend on which replica gives it, so devices and kernels must match."""
    first, *others = ({"the device": replica.device} | replica.kernels for replica in replicas)
    for index, other in enumerate(others, 1):
        for key, expected in first.items():
            if other.get(key) != expected:
                raise StartupError(
                    f"For {key}, copy {index} of the model has {other.get(key)}, and copy 0 has "
                    f"{expected}. Make the hosts alike, or choose with --kernel."
                )
