"""One allocator for each kind of cache group. Each owns its group's pool of pages.

`hashes[i]` stands for a request's tokens up to the end of page i. A `position` is a page boundary,
counted in pages; a `length` is counted in tokens.
"""

from dataclasses import dataclass, field

from core.scheduler.checkpoints import Checkpoints, rolling_step
from core.scheduler.page_pool import PagePool
from core.step.cache_group import CacheGroup
from core.step.schedule import NULL_PAGE


@dataclass(slots=True)
class PageTableRow:
    """One request's row of one group's page table."""

    pages: list[int] = field(default_factory=list)
    released: int = 0
    """The pages before this column are no longer held."""


class PagedAllocator:
    """The allocator for full and compressed groups, where a request keeps all its pages."""

    def __init__(self, group: CacheGroup, pages: int, page_size: int) -> None:
        self.group, self.pool = group, PagePool(pages)
        self._tokens_per_page = group.tokens_per_page(page_size)
        self._stride = self._tokens_per_page // page_size  # hashes to a page
        # A page that holds a single compressed entry is not needed before that entry's last token.
        self._slack = self._tokens_per_page - 1 if self._stride > 1 else 0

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

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """The last position, up to `limit`, from which this group can resume."""
        for index in range(self._stride - 1, limit, self._stride):
            if not self.pool.find(hashes[index]):
                return index
        return limit

    def cached_pages(self, hashes: list[bytes], hit: int) -> PageTableRow:
        """The row of a request that resumes at `hit`. Its pages are not held yet."""
        digests = hashes[self._stride - 1 : hit : self._stride]
        return PageTableRow([*map(self.pool.find, digests)])

    def can_admit(self, row: PageTableRow, length: int) -> bool:
        revived = sum(not self.pool.is_held(page) for page in row.pages[row.released :])
        return revived + max(0, self._missing(row, length)) <= self.pool.free

    def admit(self, row: PageTableRow) -> None:
        for page in row.pages[row.released :]:
            self.pool.share(page)

    def can_grow(self, row: PageTableRow, length: int) -> bool:
        return self._missing(row, length) <= self.pool.free

    def grow(self, row: PageTableRow, length: int, checkpoints: Checkpoints) -> int:
        """Extend the row to cover `length` tokens. Returns how many it now covers."""
        for _ in range(self._missing(row, length)):
            row.pages.append(self.pool.allocate())
        return len(row.pages) * self._tokens_per_page + self._slack

    def publish(self, row: PageTableRow, hashes: list[bytes], start: int, stop: int) -> None:
        """Let other requests find the pages that end after position `start`, up to `stop`."""
        for column in range(start // self._stride, stop // self._stride):
            self.pool.publish(row.pages[column], hashes[(column + 1) * self._stride - 1])

    def trim(
        self, row: PageTableRow, computed: int, hashes: list[bytes], checkpoints: Checkpoints
    ) -> None:
        """Release what a request no longer needs, now that `computed` tokens are committed."""

    def release(self, row: PageTableRow) -> None:
        # Last page first, so it is evicted first: a page is of no use without those before it.
        for page in reversed(row.pages[row.released :]):
            self.pool.release(page)

    def _missing(self, row: PageTableRow, length: int) -> int:
        return -(-(length - self._slack) // self._tokens_per_page) - len(row.pages)


class WindowAllocator(PagedAllocator):
    """The allocator for a sliding window, where a request keeps only the pages in its reach.

    A checkpoint is simply the pages in reach of its position. Every released page stays findable,
    but those outside a checkpoint are evicted first.
    """

    def __init__(self, group: CacheGroup, pages: int, page_size: int, demotes: bool) -> None:
        """`demotes` is False in a model with only windows, whose pool is its whole prefix cache."""
        super().__init__(group, pages, page_size)
        self._demotes = demotes
        self._reach = -(-(group.window - 1) // page_size)  # pages before a position
        self._lag = rolling_step(page_size)  # so that a hit may end a little before the answer does

    @property
    def max_checkpoints(self) -> int:
        return self.pool.size // max(1, self._reach)

    def max_length(self, row: PageTableRow, keep_free: int) -> int:
        """How many tokens the row could grow to cover, leaving `keep_free` pages in the pool."""
        return (len(row.pages) + max(0, self.pool.free - keep_free)) * self._tokens_per_page

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        position, column = limit, self._first_in_reach(limit)
        while column < position:
            if self.pool.find(hashes[column]):
                column += 1
            else:  # every position that has this page in reach is ruled out
                position, column = column, self._first_in_reach(column)
        return position

    def cached_pages(self, hashes: list[bytes], hit: int) -> PageTableRow:
        first = self._first_in_reach(hit)
        return PageTableRow([NULL_PAGE] * first + [*map(self.pool.find, hashes[first:hit])], first)

    def trim(
        self, row: PageTableRow, computed: int, hashes: list[bytes], checkpoints: Checkpoints
    ) -> None:
        first = self._first_in_reach(computed // self._tokens_per_page - self._lag)
        for column in range(row.released, first):
            self.pool.release(page := row.pages[column])
            in_checkpoint = any(column < each <= column + self._reach for each in checkpoints.fixed)
            if self._demotes and not in_checkpoint:
                self.pool.demote(page)
        row.released = max(row.released, first)

    def _first_in_reach(self, position: int) -> int:
        return max(0, position - self._reach)


class StateAllocator(PagedAllocator):
    """The allocator for recurrent state, where a page is a slot that holds one whole state.

    A running request has `working` consecutive slots: one, and one more for each draft. Column 0
    of its row names the first of them. Any other column p may name a checkpoint slot, which then
    holds the state at position p in place of a working slot. So no state is ever copied.

    The pool has the checkpoint slots. A checkpoint is skipped when they are all held.
    """

    def __init__(
        self, group: CacheGroup, slots: int, page_size: int, max_requests: int, working: int
    ) -> None:
        super().__init__(group, slots - max_requests * working, page_size)
        self._slots, self._working = slots, working
        self._free_working = list(range(self.pool.size + 1, slots + 1, working))[::-1]

    @property
    def size(self) -> int:
        return self._slots

    @property
    def held(self) -> int:
        return self._slots - self.pool.free - len(self._free_working) * self._working

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        return next((p for p in range(limit, 0, -1) if self.pool.find(hashes[p - 1])), 0)

    def cached_pages(self, hashes: list[bytes], hit: int) -> PageTableRow:
        checkpoint = self.pool.find(hashes[hit - 1]) if hit else NULL_PAGE
        return PageTableRow([NULL_PAGE] * hit + [checkpoint], released=max(hit, 1))

    def can_admit(self, row: PageTableRow, length: int) -> bool:
        return bool(self._free_working)

    def admit(self, row: PageTableRow) -> None:
        super().admit(row)
        row.pages[0] = self._free_working.pop()

    def can_grow(self, row: PageTableRow, length: int) -> bool:
        return True

    def grow(self, row: PageTableRow, length: int, checkpoints: Checkpoints) -> int:
        # Each column is decided once, before any step can reach its position.
        for position in range(len(row.pages), length // self._tokens_per_page + 1):
            wanted = position in checkpoints and self.pool.free
            row.pages.append(self.pool.allocate() if wanted else NULL_PAGE)
        return len(row.pages) * self._tokens_per_page - 1

    def publish(self, row: PageTableRow, hashes: list[bytes], start: int, stop: int) -> None:
        # `stop` counts committed tokens only, so no published state has absorbed a rejected draft.
        for position in range(start + 1, stop + 1):
            if slot := row.pages[position]:
                self.pool.publish(slot, hashes[position - 1])

    def trim(
        self, row: PageTableRow, computed: int, hashes: list[bytes], checkpoints: Checkpoints
    ) -> None:
        # A checkpoint stays held for a page: a step may start from it, and the one before it is
        # still of use to a next turn that rewrites the last few tokens.
        passed = computed // self._tokens_per_page
        for position in range(row.released, passed):
            if slot := row.pages[position]:
                self.pool.release(slot)
                superseded = position - checkpoints.rolling_step
                if checkpoints.is_rolling(superseded) and superseded not in checkpoints.fixed:
                    self.pool.demote(self.pool.find(hashes[superseded - 1]))
        row.released = max(row.released, passed)

    def release(self, row: PageTableRow) -> None:
        for slot in filter(None, row.pages[row.released :]):
            self.pool.release(slot)
        self._free_working.append(row.pages[0])
