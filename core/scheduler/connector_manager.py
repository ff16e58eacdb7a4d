"""Asks the KV connectors for prefixes that the device lacks, and tracks their loads."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from core.messages import EngineOutput, EngineRequest
from core.scheduler.cache_manager import KVCacheManager, PrefixMatch
from core.scheduler.cache_view import CacheView, ConnectorRequest, Page
from core.scheduler.connector import Load, SchedulerConnector
from core.scheduler.request import Request

_MAX_FAILED_LOADS = 2  # after so many from one connector, a request does without it


@dataclass(slots=True)
class _Record:
    """What the manager knows of one request."""

    view: ConnectorRequest
    source: SchedulerConnector | None = None
    """The connector that had the longest prefix at the last `match`."""
    loading: bool = False
    failures: Counter[SchedulerConnector] = field(default_factory=Counter)


class ConnectorManager:
    """The scheduler's interface to its connectors.

    A load only fills the prefix cache. It starts when its request would have been admitted, and
    reserves the pages that the request will need. When it ends they are released, and the request
    is admitted like any other with a prefix hit. So a failed load is just a shorter hit.
    """

    def __init__(self, cache: KVCacheManager, connectors: Sequence[SchedulerConnector]) -> None:
        self._cache, self._view, self._connectors = cache, CacheView(cache), connectors
        self._records: dict[Request, _Record] = {}
        self._arriving: set[tuple[int, bytes]] = set()  # the groups and hashes being loaded
        self._evicted: list[Page] = []
        self._counts = Counter(loaded_tokens_total=0, failed_loads_total=0)
        for group, allocator in enumerate(cache.allocators):
            allocator.pool.on_evict = partial(self._record_eviction, group)

    @property
    def loading(self) -> bool:
        return bool(self._arriving)

    @property
    def busy(self) -> bool:
        return self.loading or any(each.busy for each in self._connectors)

    def stats(self) -> dict[str, int]:
        stats = dict(self._counts)
        for connector in self._connectors:
            stats |= connector.stats()
        return stats

    def poll(self) -> None:
        for connector in self._connectors:
            connector.poll()

    def add(self, request: Request, new: EngineRequest) -> None:
        self._records[request] = _Record(view := ConnectorRequest(new, request.sequence))
        for connector in self._connectors:
            connector.added(view)

    def is_loading(self, request: Request) -> bool:
        return self._records[request].loading

    def match(self, request: Request, local: PrefixMatch) -> PrefixMatch | None:
        """The best of the device's hit and the connectors', or None if the request must wait."""
        record, best = self._records[request], local
        if record.loading or not all(each.ready(record.view) for each in self._connectors):
            return None
        for connector in self._connectors:
            if record.failures[connector] >= _MAX_FAILED_LOADS:
                continue
            if not (has := connector.match(record.view)):
                continue
            match = self._cache.match(request.sequence, request.reusable_tokens, has)
            if match.hit_pages > best.hit_pages:
                best, record.source = match._replace(needs_load=True), connector
            elif match.hit_pages == best.hit_pages and match.branch_pages > best.branch_pages:
                # The connector has a prefix that lacks a checkpoint, which this request will take.
                best = match._replace(needs_load=best.needs_load)
        if best.needs_load and self._arriving:
            pages = self._view.pages_at(record.view, best.hit_pages, local.hit_pages)
            if any((each.group, each.digest) in self._arriving for each in pages):
                return None  # another request's load brings some of them
        return best

    def start_load(
        self, request: Request, match: PrefixMatch, length: int, first_chunk: int
    ) -> bool:
        """Start to load a match, if there is room to admit the request afterwards."""
        record, allocators = self._records[request], self._cache.allocators
        if not self._cache.can_admit(request.sequence, match, length, first_chunk):
            return False
        pages = self._view.pages_at(record.view, match.hit_pages)
        self._view.hold([each for each in pages if each.page])
        missing = []
        for number, each in enumerate(pages):
            if not each.page:
                pages[number] = each._replace(page=allocators[each.group].pool.allocate())
                missing.append(pages[number])
        had = Counter(each.group for each in pages)
        for group, allocator in enumerate(allocators):  # the room for its other tokens
            for _ in range(allocator.pages_at_admission(length) - had[group]):
                pages.append(Page(group, b"", allocator.pool.allocate()))

        connector = record.source
        assert connector
        record.loading = True
        self._arriving.update((each.group, each.digest) for each in missing)
        connector.will_load(missing)
        self.report_evictions()  # first, since the load overwrites those pages
        before = self._view.resume_point(record.view, request.reusable_tokens)

        def finish(loaded: Sequence[Page]) -> None:
            for each in loaded:
                allocators[each.group].pool.publish(each.page, each.digest)
            self._view.release(pages)
            self._arriving.difference_update((each.group, each.digest) for each in missing)
            record.loading = False
            after = self._view.resume_point(record.view, match.hit_pages * self._cache.page_size)
            self._counts["loaded_tokens_total"] += max(0, after - before) * self._cache.page_size
            if len(loaded) < len(missing):
                record.failures[connector] += 1
                self._counts["failed_loads_total"] += 1

        connector.load(Load(record.view, missing, finish))
        return True

    def report_evictions(self) -> None:
        """Tell the connectors of evicted pages, before any step or load overwrites them."""
        if self._evicted:
            pages, self._evicted = self._evicted, []
            for connector in self._connectors:
                connector.evicted(pages)

    def published(self, request: Request, start: int) -> None:
        if (stop := request.sequence.published_pages) > start:
            for connector in self._connectors:
                connector.published(self._records[request].view, start, stop)

    def finished(self, request: Request, output: EngineOutput | None) -> None:
        view = self._records.pop(request).view
        for connector in self._connectors:
            connector.finished(view, output)

    def _record_eviction(self, group: int, page: int, digest: bytes) -> None:
        self._evicted.append(Page(group, digest, page))
