"""How `LLM` reaches an engine that runs in other processes."""

import queue
from collections.abc import Iterable

from core.frontend.supervision.replica_pool import ReplicaPool
from core.messages import EngineOutput, EngineRequest
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings

_POLL_SECONDS = 0.1  # how soon an interrupted `LLM.generate` is noticed


class SyncEngineClient:
    """Gives a replica pool the interface of the in-process `Engine`, so one loop drives either."""

    def __init__(
        self, settings: EngineSettings, registry: Registry, platform: PlatformEntry
    ) -> None:
        self._outputs: queue.SimpleQueue[list[EngineOutput]] = queue.SimpleQueue()
        self.pool = ReplicaPool(settings, registry, platform, lambda _, new: self._outputs.put(new))

    @property
    def busy(self) -> bool:
        return any(self.pool.request_counts())

    def add(self, requests: Iterable[EngineRequest]) -> None:
        self.pool.add(requests)

    def abort(self, ids: list[int]) -> None:
        self.pool.abort(ids)

    def step(self) -> list[EngineOutput]:
        """Wait briefly for the next outputs. The ranks step by themselves."""
        self.pool.check_health()
        try:
            return self._outputs.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return []

    def close(self) -> None:
        self.pool.close()
