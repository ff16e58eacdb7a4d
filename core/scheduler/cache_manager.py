"""Gives sequences their pages in every cache group, and finds the prefixes that are cached."""

import hashlib
from array import array
from collections.abc import Callable, Mapping
from typing import NamedTuple

from core.scheduler.allocators import (
    IsCached,
    PagedAllocator,
    StateAllocator,
    WindowAllocator,
)
from core.scheduler.sequence import CachedSequence
from core.scheduler.state_checkpoints import choose_checkpoints, rolling_pages
from core.step.cache_group import CacheGroup
from core.step.images import page_key
from core.step.lookahead import decode_tokens

_BRANCH_SEARCH_PAGES = 3  # another request's branch checkpoint is worth waiting for if this near


class PrefixMatch(NamedTuple):
    """What the prefix cache has of a sequence."""

    hit_pages: int
    """How many pages of it every group can resume from."""
    branch_pages: int
    """If it diverges from the cached prefix well beyond the hit: where to take a checkpoint."""
    in_progress: CachedSequence | None
    """A running sequence that is about to make the hit longer."""
    needs_load: bool = False
    """Whether a connector must first load some of the hit's pages."""


class KVCacheManager:
    """The scheduler's interface to the cache. It keeps the groups' allocators in step."""

    def __init__(
        self,
        pages: Mapping[CacheGroup, int],
        page_size: int,
        prefix_caching: bool,
        *,
        lookahead: int = 0,
        extra_hashed_tokens: int = 0,
    ) -> None:
        """A page's content depends on `extra_hashed_tokens` tokens beyond its end."""

        def allocator(group: CacheGroup, size: int) -> PagedAllocator:
            if group.kind == "state":
                return StateAllocator(group, size, page_size, working=decode_tokens(lookahead))
            if group.kind == "window":
                return WindowAllocator(group, size, page_size, any(each.grows for each in pages))
            return PagedAllocator(group, size, page_size)

        self.allocators = [allocator(group, size) for group, size in pages.items()]
        self.page_size = page_size
        self._growing = [each for each in self.allocators if each.group.grows]
        self._bounded = [each for each in self.allocators if not each.group.grows]
        self.largest_window = max(group.window for group in pages)
        self._prefix_caching, self._extra_hashed = prefix_caching, extra_hashed_tokens
        # By hash: the prefills under way that will publish that page, or a branch checkpoint there.
        self._pending_pages: dict[bytes, CachedSequence] = {}
        self._pending_branches: dict[bytes, CachedSequence] = {}

    def match(
        self,
        sequence: CachedSequence,
        limit: int,
        elsewhere: Callable[[int, bytes], bool] | None = None,
    ) -> PrefixMatch:
        """Look up the longest prefix, of at most `limit` tokens, that can be reused.

        A page also counts if `elsewhere` is true of its group's number and its hash.
        """

        def is_cached(allocator: PagedAllocator) -> IsCached:
            if not elsewhere:
                return allocator.pool.find
            group = self.allocators.index(allocator)
            return lambda digest: allocator.pool.find(digest) or elsewhere(group, digest)

        if not self._prefix_caching:
            return PrefixMatch(0, 0, None)
        max_pages = limit // self.page_size
        hashes = self._hash_up_to(sequence, max_pages)
        # First, the prefix whose pages every full and compressed group has.
        shared = max_pages
        for allocator in self._growing:
            shared = allocator.longest_hit(hashes, shared, is_cached(allocator))
        # Windows and states resume only at checkpoints. Step back until all have one at one place.
        hit, previous = shared, -1
        while hit != previous:
            previous = hit
            for allocator in self._bounded:
                hit = allocator.longest_hit(hashes, hit, is_cached(allocator))
        if not self._growing:
            shared = hit

        in_progress = self._pending_pages.get(hashes[shared]) if shared < max_pages else None
        if shared - hit <= rolling_pages(self.page_size):  # near enough to need no new checkpoint
            return PrefixMatch(hit, 0, in_progress)
        for digest in hashes[max(0, shared - _BRANCH_SEARCH_PAGES) : shared]:
            in_progress = in_progress or self._pending_branches.get(digest)
        # The checkpoint goes a page early, as two requests may share a few more tokens by chance.
        return PrefixMatch(hit, shared - 1, in_progress)

    def can_admit(
        self, sequence: CachedSequence, match: PrefixMatch, length: int, first_chunk: int
    ) -> bool:
        """Whether there is room for `admit`, and for those pages of the hit that are elsewhere."""
        return all(
            each.can_admit(
                each.cached_pages(sequence.hashes, match.hit_pages),
                length if each.group.grows else first_chunk,
            )
            for each in self.allocators
        )

    def admit(
        self, sequence: CachedSequence, match: PrefixMatch, length: int, first_chunk: int
    ) -> bool:
        """Take pages for a prefill of `length` tokens, or else take none.

        The growing groups get all their pages now, so that they cannot run out midway. The bounded
        ones get those for the `first_chunk` tokens, and `grow` before each further chunk.
        """
        hit, hashes, allocators = match.hit_pages, sequence.hashes, self.allocators
        page_tables = [each.cached_pages(hashes, hit) for each in allocators]
        lengths = [length if each.group.grows else first_chunk for each in allocators]
        needs = list(zip(allocators, page_tables, lengths, strict=True))
        if not all(each.can_admit(table, wanted) for each, table, wanted in needs):
            return False
        if self._prefix_caching:
            self._register_prefill(sequence, match)
        for each, table, _ in needs:
            each.admit(table)
        sequence.page_tables, sequence.published_pages = page_tables, hit
        sequence.capacity = min(a.grow(table, n, sequence.checkpoints) for a, table, n in needs)
        return True

    def max_length(self, sequence: CachedSequence, wanted: int, keep_free: int) -> int:
        """How many of `wanted` tokens the windows have room for, if `keep_free` pages stay free."""
        for allocator, table in zip(self.allocators, sequence.page_tables, strict=True):
            if isinstance(allocator, WindowAllocator):
                wanted = min(wanted, allocator.max_length(table, keep_free))
        return wanted

    def grow(self, sequence: CachedSequence, length: int) -> list[tuple[int, int, int]] | None:
        """Make room for `length` tokens in every group, or else return None and take nothing.

        Returns the new entries of its page tables, each as a group's number, a column and a page.
        """
        tables = sequence.page_tables
        for number, allocator in enumerate(self.allocators):
            if not allocator.can_grow(tables[number], length):
                return None
        entries, capacities = [], []
        for number, allocator in enumerate(self.allocators):
            pages = tables[number].pages
            had = len(pages)
            capacities.append(allocator.grow(tables[number], length, sequence.checkpoints))
            for column in range(had, len(pages)):
                if pages[column]:
                    entries.append((number, column, pages[column]))
        sequence.capacity = min(capacities)
        return entries

    def commit(self, sequence: CachedSequence, computed: int) -> None:
        """Publish the full pages among the first `computed` tokens, and release outgrown ones."""
        start, stop = (
            sequence.published_pages,
            min(computed // self.page_size, self._hashable(sequence)),
        )
        hashes = self._hash_up_to(sequence, stop) if self._prefix_caching else []
        for number, allocator in enumerate(self.allocators):
            table = sequence.page_tables[number]
            if hashes:
                allocator.publish(table, hashes, start, stop)
            if self._bounded:
                allocator.trim(table, computed, hashes, sequence.checkpoints)
        for digest in hashes[start:stop]:
            self._pending_pages.pop(digest, None)
            if self._pending_branches.get(digest) is sequence:
                del self._pending_branches[digest]
        sequence.published_pages = max(start, stop)

    def release(self, sequence: CachedSequence) -> None:
        for pending in (self._pending_pages, self._pending_branches):
            for digest in sequence.hashes[sequence.published_pages :]:
                if pending.get(digest) is sequence:
                    del pending[digest]
        for allocator, table in zip(self.allocators, sequence.page_tables, strict=True):
            allocator.release(table)
        sequence.page_tables, sequence.capacity, sequence.published_pages = [], 0, 0

    def forget_prefixes(self) -> None:
        """Empty the prefix cache, because its pages are about to lose their values or meaning."""
        for allocator in self.allocators:
            allocator.pool.unpublish_all()

    def _register_prefill(self, sequence: CachedSequence, match: PrefixMatch) -> None:
        """Choose a new prefill's checkpoints, and record what it will add to the prefix cache."""
        hashes = self._hash_up_to(sequence, self._hashable(sequence))
        for digest in hashes[match.hit_pages :]:
            self._pending_pages.setdefault(digest, sequence)
        if self._bounded:
            room = min(each.max_checkpoints for each in self._bounded)
            sequence.checkpoints = choose_checkpoints(
                sequence.length, match.hit_pages, match.branch_pages, self.page_size, room
            )
        if match.branch_pages:
            self._pending_branches.setdefault(hashes[match.branch_pages - 1], sequence)

    def _hashable(self, sequence: CachedSequence) -> int:
        return (sequence.length - self._extra_hashed) // self.page_size

    def _hash_up_to(self, sequence: CachedSequence, pages: int) -> list[bytes]:
        """The sequence's hashes, extended to cover at least `pages` pages."""
        hashes, size, prompt = sequence.hashes, self.page_size, sequence.prompt
        hashes += prompt.hashes[len(hashes) : pages]
        for index in range(len(hashes), pages):
            parent = hashes[-1] if hashes else hashlib.sha256(b"salt" + prompt.salt).digest()
            end = (index + 1) * size + self._extra_hashed
            tokens = array("i", sequence.tokens(index * size, end))
            images = page_key(prompt.images, index * size, end) if prompt.images else b""
            hashes.append(hashlib.sha256(parent + tokens.tobytes() + images).digest())
            if end <= len(prompt.tokens):
                prompt.hashes.append(hashes[-1])
        return hashes
