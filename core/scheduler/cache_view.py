"""The device's prefix cache and its requests, as a KV connector sees them.

A `boundary` is a number of whole pages.
"""

from collections.abc import Sequence
from typing import NamedTuple

from core.messages import EngineRequest
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.sequence import CachedSequence


class Page(NamedTuple):
    """One page, or one state checkpoint, of a cache group."""

    group: int
    """The group's number in `CacheView.groups`."""
    digest: bytes
    """A hash of the request's salt, and of all that it contains up to the page's end."""
    page: int
    """Where it is in the group's tensors, or 0 if it is not on the device."""
    position: int = -1
    """Which of a request's `hashes` is its digest. An evicted page belongs to no request."""


class ConnectorRequest:
    """A request from its arrival to its end. A connector may use it as a key."""

    def __init__(self, request: EngineRequest, sequence: CachedSequence) -> None:
        self.request = request
        self._sequence = sequence

    @property
    def length(self) -> int:
        """How many tokens it has, in its prompt and its output."""
        return self._sequence.length

    @property
    def hashes(self) -> Sequence[bytes]:
        """The hash of each whole page, as far as it has been looked up or computed."""
        return self._sequence.hashes

    @property
    def checkpoints(self) -> frozenset[int]:
        """The boundaries in its prompt at which its windows and states are kept."""
        return self._sequence.checkpoints.fixed


class CacheView:
    """The device's prefix cache, in which a connector can find pages and keep them. A `boundary` is
    a position in a request, counted in whole pages."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self.groups = [each.group for each in cache.allocators]
        """The cache groups, in the order of their numbers."""
        self.page_size = cache.page_size
        """The tokens between two boundaries."""

    def find(self, group: int, digest: bytes) -> int:
        """Where a page is on the device, or 0."""
        return self._cache.allocators[group].pool.find(digest)

    def resume_point(self, request: ConnectorRequest, max_tokens: int) -> int:
        """The last boundary within `max_tokens` from which the device could resume a request."""
        limit = max(0, min(max_tokens, request.length - 1))
        return self._cache.match(request._sequence, limit).hit_pages

    def pages_at(self, request: ConnectorRequest, boundary: int, start: int = 0) -> list[Page]:
        """The pages of every group that it takes to resume a request at a boundary, less the full
        and compressed ones that end by boundary `start`."""
        hashes, pages = request.hashes, []
        for group, allocator in enumerate(self._cache.allocators):
            for position in allocator.resume_positions(boundary, start):
                digest = hashes[position]
                pages.append(Page(group, digest, allocator.pool.find(digest), position))
        return pages

    def next_evictions(self, group: int, count: int) -> list[Page]:
        """The pages that `SchedulerConnector.evicted` will name next, unless they are used."""
        oldest = self._cache.allocators[group].pool.oldest(count)
        return [Page(group, digest, page) for page, digest in oldest]

    def hold(self, pages: Sequence[Page]) -> None:
        """Keep pages that are on the device from eviction, until `release`."""
        for each in pages:
            self._cache.allocators[each.group].pool.acquire(each.page)

    def release(self, pages: Sequence[Page]) -> None:
        """Let pages that `hold` kept be evicted again."""
        for each in reversed(pages):  # so that a prefix is evicted from its end
            self._cache.allocators[each.group].pool.release(each.page)
