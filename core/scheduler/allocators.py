"""One allocator for each kind of cache group. Each owns its group's pool of pages.

`hashes[i]` stands for a request's tokens up to the end of page i. A `boundary` is a number of
whole pages, and a `length` is a number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from core.scheduler.page_pool import PagePool
from core.scheduler.state_checkpoints import StateCheckpoints, rolling_pages
from core.step.cache_group import CacheGroup
from core.step.pages import cdiv
from core.step.schedule import NULL_PAGE

IsCached = Callable[[bytes], object]
"""Whether the page with this hash can be had."""


@dataclass(slots=True)
class RequestPageTable:
    """One request's page table in one cache group."""

    pages: list[int] = field(default_factory=list)
    released: int = 0
    """The pages before this column are no longer held."""


class PagedAllocator:
    """The allocator for full and compressed groups, where a request keeps all its pages."""

    def __init__(self, group: CacheGroup, pages: int, page_size: int) -> None:
        self.group, self.pool = group, PagePool(pages)
        self._tokens_per_page = group.tokens_per_page(page_size)
        self._hashes_per_page = self._tokens_per_page // page_size
        # When a page is one compressed entry, it is allocated only with the entry's last token.
        self._unpaged_tokens = self._tokens_per_page - 1 if self._hashes_per_page > 1 else 0

    @property
    def size(self) -> int:
        return self.pool.size

    @property
    def held(self) -> int:
        return self.pool.size - self.pool.free

    @property
    def max_checkpoints(self) -> int:
        """How many checkpoints the pool could hold."""
        return self.pool.size

    def longest_hit(self, hashes: list[bytes], limit: int, is_cached: IsCached) -> int:
        """The last boundary, up to `limit`, from which this group can resume."""
        for index in range(self._hashes_per_page - 1, limit, self._hashes_per_page):
            if not is_cached(hashes[index]):
                return index
        return limit

    def resume_positions(self, boundary: int, start: int) -> range:
        """Which hashes name the pages that it takes to resume at a boundary. A request that can
        already resume at `start` has the others."""
        step = self._hashes_per_page
        return range(start // step * step + step - 1, boundary, step)

    def pages_at_admission(self, length: int) -> int:
        """How many pages a prefill of `length` tokens takes at once. Bounded groups grow later."""
        return self._missing(RequestPageTable(), length) if self.group.grows else 0

    def cached_pages(self, hashes: list[bytes], hit: int) -> RequestPageTable:
        """The table of a request that resumes at `hit`. Its pages are not held yet."""
        digests = hashes[self._hashes_per_page - 1 : hit : self._hashes_per_page]
        return RequestPageTable([*map(self.pool.find, digests)])

    def can_admit(self, table: RequestPageTable, length: int) -> bool:
        revived = sum(not self.pool.is_held(page) for page in table.pages[table.released :])
        return revived + max(0, self._missing(table, length)) <= self.pool.free

    def admit(self, table: RequestPageTable) -> None:
        for page in table.pages[table.released :]:
            self.pool.acquire(page)

    def can_grow(self, table: RequestPageTable, length: int) -> bool:
        return self._missing(table, length) <= self.pool.free

    def grow(self, table: RequestPageTable, length: int, checkpoints: StateCheckpoints) -> int:
        """Extend the table to cover `length` tokens. Returns how many it now covers."""
        for _ in range(self._missing(table, length)):
            table.pages.append(self.pool.allocate())
        return len(table.pages) * self._tokens_per_page + self._unpaged_tokens

    def publish(self, table: RequestPageTable, hashes: list[bytes], start: int, stop: int) -> None:
        """Let other requests find the pages that end after boundary `start`, up to `stop`."""
        for column in range(start // self._hashes_per_page, stop // self._hashes_per_page):
            self.pool.publish(table.pages[column], hashes[(column + 1) * self._hashes_per_page - 1])

    def trim(
        self,
        table: RequestPageTable,
        computed: int,
        hashes: list[bytes],
        checkpoints: StateCheckpoints,
    ) -> None:
        """Release what a request no longer needs, now that `computed` tokens are committed."""

    def release(self, table: RequestPageTable) -> None:
        # Last page first, so it is evicted first: a page is of no use without those before it.
        for page in reversed(table.pages[table.released :]):
            self.pool.release(page)

    def _missing(self, table: RequestPageTable, length: int) -> int:
        return cdiv(length - self._unpaged_tokens, self._tokens_per_page) - len(table.pages)


class WindowAllocator(PagedAllocator):
    """The allocator for a sliding window, where a request keeps only the pages in its reach.

    A checkpoint is simply the pages in reach of its boundary. Every released page stays findable,
    but those outside a checkpoint are evicted first.
    """

    def __init__(self, group: CacheGroup, pages: int, page_size: int, demotes: bool) -> None:
        """`demotes` is False in a model with only windows, whose pool is its whole prefix cache."""
        super().__init__(group, pages, page_size)
        self._demotes = demotes
        self._reach = cdiv(group.window - 1, page_size)  # pages before a boundary
        # A few more pages are kept, so that a next turn can hit slightly before an answer's end.
        self._pages_kept_behind = rolling_pages(page_size)

    @property
    def max_checkpoints(self) -> int:
        return self.pool.size // max(1, self._reach)

    def max_length(self, table: RequestPageTable, keep_free: int) -> int:
        """How many tokens the table could grow to cover, leaving `keep_free` pages in the pool."""
        return (len(table.pages) + max(0, self.pool.free - keep_free)) * self._tokens_per_page

    def longest_hit(self, hashes: list[bytes], limit: int, is_cached: IsCached) -> int:
        boundary, column = limit, self._first_in_reach(limit)
        while column < boundary:
            if is_cached(hashes[column]):
                column += 1
            else:  # every boundary that has this page in reach is ruled out
                boundary, column = column, self._first_in_reach(column)
        return boundary

    def resume_positions(self, boundary: int, start: int) -> range:
        return range(self._first_in_reach(boundary), boundary)

    def cached_pages(self, hashes: list[bytes], hit: int) -> RequestPageTable:
        first = self._first_in_reach(hit)
        return RequestPageTable(
            [NULL_PAGE] * first + [*map(self.pool.find, hashes[first:hit])], first
        )

    def trim(
        self,
        table: RequestPageTable,
        computed: int,
        hashes: list[bytes],
        checkpoints: StateCheckpoints,
    ) -> None:
        first = self._first_in_reach(computed // self._tokens_per_page - self._pages_kept_behind)
        for column in range(table.released, first):
            self.pool.release(page := table.pages[column])
            in_checkpoint = any(column < each <= column + self._reach for each in checkpoints.fixed)
            if self._demotes and not in_checkpoint:
                self.pool.demote(page)
        table.released = max(table.released, first)

    def _first_in_reach(self, boundary: int) -> int:
        return max(0, boundary - self._reach)


class StateAllocator(PagedAllocator):
    """The allocator for recurrent state, where a page is a slot that holds one whole state.

    A running request has `working` slots: one, and one more for each draft. They are the first
    columns of its table. Each further column stands for a page boundary, and may name a checkpoint
    slot, which then holds the state at that boundary in place of a working slot. So no state is
    ever copied. A checkpoint is skipped if every slot is held.
    """

    def __init__(self, group: CacheGroup, slots: int, page_size: int, working: int) -> None:
        super().__init__(group, slots, page_size)
        self._working = working
        self._offset = working - 1  # from a boundary to its column

    def longest_hit(self, hashes: list[bytes], limit: int, is_cached: IsCached) -> int:
        return next((n for n in range(limit, 0, -1) if is_cached(hashes[n - 1])), 0)

    def resume_positions(self, boundary: int, start: int) -> range:
        return range(max(0, boundary - 1), boundary)

    def cached_pages(self, hashes: list[bytes], hit: int) -> RequestPageTable:
        pages = [NULL_PAGE] * (self._working + hit)
        if hit:
            pages[-1] = self.pool.find(hashes[hit - 1])
        return RequestPageTable(pages, released=self._offset + max(hit, 1))

    def admit(self, table: RequestPageTable) -> None:
        super().admit(table)
        table.pages[: self._working] = [self.pool.allocate() for _ in range(self._working)]

    def can_grow(self, table: RequestPageTable, length: int) -> bool:
        return True

    def grow(self, table: RequestPageTable, length: int, checkpoints: StateCheckpoints) -> int:
        # Each column is decided once, before any step can reach its boundary.
        for boundary in range(len(table.pages) - self._offset, length // self._tokens_per_page + 1):
            wanted = boundary in checkpoints and self.pool.free
            table.pages.append(self.pool.allocate() if wanted else NULL_PAGE)
        return (len(table.pages) - self._offset) * self._tokens_per_page - 1

    def publish(self, table: RequestPageTable, hashes: list[bytes], start: int, stop: int) -> None:
        # `stop` counts committed tokens only, so no published state has absorbed a rejected draft.
        for boundary in range(start + 1, stop + 1):
            if slot := table.pages[self._offset + boundary]:
                self.pool.publish(slot, hashes[boundary - 1])

    def trim(
        self,
        table: RequestPageTable,
        computed: int,
        hashes: list[bytes],
        checkpoints: StateCheckpoints,
    ) -> None:
        # A checkpoint stays held for a page: a step may start from it, and the one before it is
        # still of use to a next turn that rewrites the last few tokens.
        passed = computed // self._tokens_per_page
        for boundary in range(table.released - self._offset, passed):
            if slot := table.pages[self._offset + boundary]:
                self.pool.release(slot)
                superseded = boundary - checkpoints.rolling_pages
                if checkpoints.is_rolling(superseded) and superseded not in checkpoints.fixed:
                    self.pool.demote(self.pool.find(hashes[superseded - 1]))
        table.released = max(table.released, self._offset + passed)

    def release(self, table: RequestPageTable) -> None:
        for slot in filter(None, table.pages[: self._working] + table.pages[table.released :]):
            self.pool.release(slot)

    def _missing(self, table: RequestPageTable, length: int) -> int:
        return self._working  # all that admission needs, whatever the length
