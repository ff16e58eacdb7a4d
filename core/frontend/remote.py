"""Ranks in other processes, driven as `LLM` drives an engine in its own."""

import queue
from collections.abc import Iterable
from contextlib import suppress

from core.frontend.supervision.replica_pool import ReplicaPool
from core.messages import EngineOutput, EngineRequest
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings


class RemoteEngine:
    def __init__(
        self, settings: EngineSettings, registry: Registry, platform: PlatformEntry
    ) -> None:
        self._news: queue.SimpleQueue[list[EngineOutput]] = queue.SimpleQueue()
        self._live: set[int] = set()
        self._fleet = ReplicaPool(settings, registry, platform, self._news.put)
        self.start, self.close = self._fleet.start, self._fleet.close

    @property
    def busy(self) -> bool:
        return bool(self._live)

    def add(self, requests: list[EngineRequest]) -> None:
        self._live.update(request.id for request in requests)
        self._fleet.add(requests)

    def abort(self, ids: Iterable[int]) -> None:
        self._live -= (aborted := set(ids))
        self._fleet.abort(aborted)

    def step(self) -> list[EngineOutput]:
        self._fleet.check()
        updates = []
        with suppress(queue.Empty):
            updates = [each for each in self._news.get(timeout=0.1) if each.id in self._live]
        self._live -= {update.id for update in updates if update.finish_reason}
        return updates
