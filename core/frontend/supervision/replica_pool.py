"""Every replica, as one engine."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait

from core.errors import EngineDeadError, StartupError
from core.frontend.supervision.launchers import open_launcher
from core.frontend.supervision.routing import ReplicaRouter
from core.frontend.supervision.supervisor import Supervisor
from core.loading.source import ModelSource
from core.messages import EngineOutput, EngineRequest, SchedulerStats
from core.parallel.layout import ParallelLayout
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings


class ReplicaPool:
    def __init__(
        self,
        settings: EngineSettings,
        registry: Registry,
        platform: PlatformEntry,
        on_news: Callable[[list[EngineOutput]], None],
    ) -> None:
        """`on_news` is called from any thread: with updates, and with none on a `failure`."""
        self.failure: str | None = None
        self.pages = self.kernel_fallbacks = 0
        self._settings, self._on_news, self._lanes = (
            settings,
            on_news,
            ParallelLayout.of(settings).dp_ranks,
        )
        self._launcher, self._closing = open_launcher(settings, platform), threading.Lock()
        replicas = range(ParallelLayout.of(settings).replicas)
        self._live: list[set[int]] = [set() for _ in range(len(replicas) * self._lanes)]
        shared = (settings, registry.inventory(), self._launcher, self._deliver, self._fail)
        self._supervisors = [Supervisor(replica, *shared) for replica in replicas]

    @property
    def ready(self) -> bool:
        """Whether a new request would be served now, and not after a restart."""
        return not self.failure and any(each.ready for each in self._supervisors)

    @property
    def restarts(self) -> int:
        return sum(each.restarts for each in self._supervisors)

    def load(self) -> SchedulerStats:
        loads = [load for each in self._supervisors for load in each.loads]
        earlier = sum(each.earlier_preemptions for each in self._supervisors)
        return SchedulerStats(
            sum(load.running for load in loads),
            sum(load.held_pages for load in loads),
            sum(load.preemptions for load in loads) + earlier,
        )

    def check(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)

    def start(self, source: ModelSource) -> int:
        """Block until every replica is ready, and return the longest request that all take."""
        for supervisor in self._supervisors:
            supervisor.start(source)
        futures = [supervisor.started for supervisor in self._supervisors]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        facts, settings = [future.result() for future in futures], self._settings
        for replica, other in enumerate(facts):
            first, its = ({"the device": each.device} | each.kernels for each in (facts[0], other))
            for key in (key for key in first if its.get(key) != first[key]):
                raise StartupError(
                    f"For {key}, copy {replica} of the model has {its.get(key)}, and copy 0 has "
                    f"{first[key]}. Make the hosts alike, or choose with --kernel."
                )
        pages = [each.pages for each in facts for _ in range(self._lanes)]
        self.pages, self.kernel_fallbacks = sum(pages), facts[0].kernel_fallbacks
        self._router = ReplicaRouter(pages, settings.block_size, settings.enable_prefix_caching)
        return min(each.max_model_len for each in facts)

    def add(self, requests: Iterable[EngineRequest]) -> None:
        ready = [each.ready for each in self._supervisors for _ in range(self._lanes)]
        routed = defaultdict(list)
        for request in requests:
            cache = self._router.choose(request, [len(live) for live in self._live], ready)
            self._live[cache].add(request.id)
            routed[cache // self._lanes].append((request, cache % self._lanes))
        for replica, own in routed.items():
            self._supervisors[replica].add(own)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            for cache, live in enumerate(self._live):
                if request_id in live:
                    live.discard(request_id)
                    self._supervisors[cache // self._lanes].abort(request_id)

    def pause(self, ids: list[int], paused: bool) -> None:
        for supervisor in self._supervisors:
            supervisor.pause(ids, paused)

    def close(self) -> None:
        self._fail("The engine was closed.")
        if self._closing.acquire(blocking=False):
            for supervisor in self._supervisors:
                supervisor.close()
            self._launcher.close()

    def _deliver(self, updates: list[EngineOutput]) -> None:
        self._on_news(updates)
        if finished := {update.id for update in updates if update.finish_reason}:
            for live in self._live:
                live -= finished

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._on_news([])
