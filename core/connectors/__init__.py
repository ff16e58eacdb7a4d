"""KV connectors, which keep or fetch pages of the cache somewhere beyond the device."""

from core.connectors.base import RankContext, WorkerConnector
from core.scheduler.cache_view import CacheView, ConnectorRequest, Page
from core.scheduler.connector import Load, SchedulerConnector, SchedulerContext
from core.worker.cache_pages import CachePages

__all__ = [
    "CachePages",
    "CacheView",
    "ConnectorRequest",
    "Load",
    "Page",
    "RankContext",
    "SchedulerConnector",
    "SchedulerContext",
    "WorkerConnector",
]
