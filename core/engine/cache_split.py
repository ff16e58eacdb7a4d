"""How a given amount of memory is split among the cache groups.

Recurrent state and windows are bounded by the number of requests, while the full and compressed
groups grow with their length. The split aims for all of them to run out at about the same load.
"""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from core.scheduler.state_checkpoints import rolling_pages
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens, max_overrun
from core.step.pages import cdiv

Pages = dict[CacheGroup, int]

STATE = CacheGroup("state")
UNLIMITED = 1 << 40

# The bounded groups are sized for as many typical requests as the full group holds.
_TYPICAL_TOKENS = 2048
_TYPICAL_WINDOWS = 8  # for a large window, the typical request is this many windows long

_MIN_CHECKPOINT_SLOTS = 4  # a prompt's end, a branch point, and two of an answer
_MAX_CHECKPOINT_SLOTS_PER_REQUEST = 4


@dataclass(frozen=True)
class RequestLimits:
    """The limits on requests that a cache is sized for."""

    max_len: int
    max_seqs: int
    max_batched_tokens: int
    page_size: int
    lookahead: int = 0

    def request_pages(self, group: CacheGroup, length: int, chunk: int = 0) -> int:
        """The most pages that a request of `length` tokens holds, with `chunk` in flight."""
        if group.kind == "state":
            return decode_tokens(self.lookahead)
        pages = cdiv(length, group.tokens_per_page(self.page_size))
        if group.grows:
            return pages
        # The window, the pages kept behind it for prefix hits, and a partial page at each end.
        in_reach = cdiv(group.window + chunk + max_overrun(self.lookahead), self.page_size)
        return min(pages, in_reach + rolling_pages(self.page_size) + 2)

    def min_pages(self, group: CacheGroup) -> int:
        """The pages with which one request of the greatest length can run alone."""
        return self.request_pages(group, self.max_len, self.max_batched_tokens)


@dataclass(frozen=True)
class CacheSplit:
    """Works out each group's pages. Sizes are given in *full pages*: those of a full group."""

    page_bytes: Mapping[CacheGroup, int]
    limits: RequestLimits
    prefix_caching: bool
    min_seqs: int = 1
    """How many requests must have room for their state."""
    max_full_pages: int = UNLIMITED

    @property
    def longest(self) -> int:
        """The full pages of the longest request."""
        return cdiv(self.limits.max_len, self.limits.page_size)

    def nbytes(self, pages: Pages) -> int:
        return sum(count * self.page_bytes[group] for group, count in pages.items())

    def minimum(self, full_pages: int) -> Pages:
        """The smallest cache in which a request of `full_pages` can run."""
        return self._pages(full_pages, load=0)

    def divide(self, memory: int, length_is_required: bool) -> tuple[Pages, int]:
        """Each group's pages within `memory`, and how many requests may run at once.

        The longest request comes first. Unless its length is required, though, it may claim only a
        third of the memory ahead of the bounded groups, and is otherwise shortened.
        """
        reserved = _largest(lambda n: self.nbytes(self.minimum(n)) <= memory, self.longest)
        if not length_is_required:
            reserved = _largest(lambda n: self.nbytes(self._growing(n)) <= memory // 3, reserved)

        def pages_at(load: int) -> Pages:
            return self._pages(min(max(load, reserved), self.max_full_pages), load)

        load = _largest(lambda n: self.nbytes(pages_at(n)) <= memory, UNLIMITED)
        return pages_at(load), self._max_seqs(load)

    def around(self, full_pages: int, memory: int) -> tuple[Pages, int]:
        """As `divide`, for a given number of full pages."""
        load = _largest(lambda n: self.nbytes(self._pages(full_pages, n)) <= memory, UNLIMITED)
        return self._pages(full_pages, load), self._max_seqs(load)

    def _pages(self, full_pages: int, load: int) -> Pages:
        """The growing groups at `full_pages`, and the bounded ones for the number of typical
        requests that would fill `load` full pages."""
        pages = self._growing(full_pages)
        only_windows = not pages
        for group in self.page_bytes:
            if group.kind == "window":
                wanted = UNLIMITED if only_windows else self._window_pages(group, load)
                pages[group] = min(wanted, full_pages)
            elif group.kind == "state":
                pages[group] = self._state_slots(load)
        return pages

    def _growing(self, full_pages: int) -> Pages:
        tokens = full_pages * self.limits.page_size
        return {g: self.limits.request_pages(g, tokens) for g in self.page_bytes if g.grows}

    def _window_pages(self, group: CacheGroup, load: int) -> int:
        typical = max(_TYPICAL_TOKENS, _TYPICAL_WINDOWS * group.window)
        requests = min(self._requests(load, typical), self.limits.max_seqs)
        held = requests * self.limits.request_pages(group, self.limits.max_len)
        checkpoints = held // 2 if self.prefix_caching else 0
        return self.limits.min_pages(group) + held + checkpoints

    def _state_slots(self, load: int) -> int:
        running = self._max_seqs(load) * decode_tokens(self.limits.lookahead)
        if not self.prefix_caching:
            return running
        most = _MAX_CHECKPOINT_SLOTS_PER_REQUEST * self.limits.max_seqs
        checkpoints = min(self._requests(load, _TYPICAL_TOKENS) // 2, most)
        return running + max(checkpoints, _MIN_CHECKPOINT_SLOTS)

    def _max_seqs(self, load: int) -> int:
        if STATE not in self.page_bytes:
            return self.limits.max_seqs
        return max(self.min_seqs, min(self._requests(load, _TYPICAL_TOKENS), self.limits.max_seqs))

    def _requests(self, load: int, length: int) -> int:
        return load * self.limits.page_size // min(length, self.limits.max_len)


def _largest(fits: Callable[[int], bool], limit: int) -> int:
    """The largest number up to `limit` that fits, or 0. All smaller ones must fit too."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda n: not fits(n))
