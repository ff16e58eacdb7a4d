"""Gives sequences their pages in every cache group, and finds the prefixes that are cached."""

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from core.scheduler.allocators import PagedAllocator, PageTableRow, StateAllocator, WindowAllocator
from core.scheduler.checkpoints import Checkpoints, choose_checkpoints, rolling_step
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens

_NO_CHECKPOINTS = Checkpoints()


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's committed tokens, and the pages that it holds for them."""

    tokens: list[int]
    salt: bytes
    """Sequences share pages only if their salts are equal."""
    hashes: list[bytes] = field(default_factory=list)
    """For each full page, a hash of the salt and every token up to the page's end."""
    rows: list[PageTableRow] = field(default_factory=list)
    """Its row of each group's page table."""
    capacity: int = 0
    """How many tokens every group has room for."""
    published: int = 0
    """How many pages' worth of its tokens have been offered to the prefix cache."""
    checkpoints: Checkpoints = _NO_CHECKPOINTS


class PrefixMatch(NamedTuple):
    """What the prefix cache has of a sequence. Positions are counted in pages."""

    hit: int
    """The position from which every group can resume."""
    branch: int
    """Where it should take a checkpoint because it leaves the cached full pages there, or 0."""
    in_progress: Sequence | None
    """A running sequence that is about to make the hit longer."""


class KVCacheManager:
    """The scheduler's interface to the cache. It keeps the groups' allocators in step."""

    def __init__(
        self,
        pages: Mapping[CacheGroup, int],
        page_size: int,
        prefix_caching: bool,
        *,
        max_requests: int,
        lookahead: int = 0,
        hash_overhang: int = 0,
    ) -> None:
        """With a `hash_overhang`, a page's content depends on so many tokens beyond its end."""

        def allocator(group: CacheGroup, size: int) -> PagedAllocator:
            if group.kind == "state":
                working = decode_tokens(lookahead)
                return StateAllocator(group, size, page_size, max_requests, working)
            if group.kind == "window":
                return WindowAllocator(group, size, page_size, any(each.grows for each in pages))
            return PagedAllocator(group, size, page_size)

        self.allocators = [allocator(group, size) for group, size in pages.items()]
        self.page_size = page_size
        self._growing = [each for each in self.allocators if each.group.grows]
        self._bounded = [each for each in self.allocators if not each.group.grows]
        self.largest_window = max(group.window for group in pages)
        self._prefix_caching, self._overhang = prefix_caching, hash_overhang
        # By hash: the prefills under way that will publish that page, or a branch checkpoint there.
        self._pending_pages: dict[bytes, Sequence] = {}
        self._pending_branches: dict[bytes, Sequence] = {}

    def match(self, sequence: Sequence, limit: int) -> PrefixMatch:
        """Look up the longest prefix, of at most `limit` tokens, that can be reused."""
        if not self._prefix_caching:
            return PrefixMatch(0, 0, None)
        shared = last = limit // self.page_size
        hashes = self._hash_up_to(sequence, last)
        for allocator in self._growing:
            shared = allocator.longest_hit(hashes, shared)
        hit = shared
        while (
            earlier := min((a.longest_hit(hashes, hit) for a in self._bounded), default=hit)
        ) < hit:
            hit = earlier
        if not self._growing:
            shared = hit
        in_progress = self._pending_pages.get(hashes[shared]) if shared < last else None
        if shared - hit <= rolling_step(self.page_size):
            return PrefixMatch(hit, 0, in_progress)
        # The checkpoint goes a page early, as two requests may share a few more tokens by chance.
        nearby = (
            self._pending_branches.get(digest) for digest in hashes[max(0, shared - 3) : shared]
        )
        return PrefixMatch(hit, shared - 1, in_progress or next(filter(None, nearby), None))

    def admit(self, sequence: Sequence, match: PrefixMatch, length: int, first_chunk: int) -> bool:
        """Take pages for a prefill of `length` tokens, or else take none.

        The growing groups get all their pages now, so that they cannot run out midway. The bounded
        ones get those for the `first_chunk` tokens, and `grow` before each further chunk.
        """
        hit, hashes, allocators = match.hit, sequence.hashes, self.allocators
        rows = [each.cached_pages(hashes, hit) for each in allocators]
        lengths = [length if each.group.grows else first_chunk for each in allocators]
        needs = list(zip(allocators, rows, lengths, strict=True))
        if not all(each.can_admit(row, wanted) for each, row, wanted in needs):
            return False
        if self._prefix_caching:
            self._announce(sequence, match)
        for each, row, _ in needs:
            each.admit(row)
        sequence.rows, sequence.published = rows, hit
        sequence.capacity = min(a.grow(row, n, sequence.checkpoints) for a, row, n in needs)
        return True

    def max_length(self, sequence: Sequence, wanted: int, keep_free: int) -> int:
        """How many of `wanted` tokens the windows have room for, if `keep_free` pages stay free."""
        for allocator, row in zip(self.allocators, sequence.rows, strict=True):
            if isinstance(allocator, WindowAllocator):
                wanted = min(wanted, allocator.max_length(row, keep_free))
        return wanted

    def grow(self, sequence: Sequence, length: int) -> list[tuple[int, int, int]] | None:
        """Make room for `length` tokens in every group, or else return None and take nothing.

        Returns the new entries of its page tables, each as a group's number, a column and a page.
        """
        own = list(zip(self.allocators, sequence.rows, strict=True))
        if not all(allocator.can_grow(row, length) for allocator, row in own):
            return None
        entries, capacities = [], []
        for number, (allocator, row) in enumerate(own):
            had = len(row.pages)
            capacities.append(allocator.grow(row, length, sequence.checkpoints))
            entries += [(number, at, page) for at, page in enumerate(row.pages[had:], had) if page]
        sequence.capacity = min(capacities)
        return entries

    def commit(self, sequence: Sequence, computed: int) -> None:
        """Publish the full pages among the first `computed` tokens, and release outgrown ones."""
        start, stop = sequence.published, min(computed // self.page_size, self._hashable(sequence))
        hashes = self._hash_up_to(sequence, stop) if self._prefix_caching else []
        for allocator, row in zip(self.allocators, sequence.rows, strict=True):
            if hashes:
                allocator.publish(row, hashes, start, stop)
            allocator.trim(row, computed, hashes, sequence.checkpoints)
        for digest in hashes[start:stop]:
            self._pending_pages.pop(digest, None)
            if self._pending_branches.get(digest) is sequence:
                del self._pending_branches[digest]
        sequence.published = max(start, stop)

    def release(self, sequence: Sequence) -> None:
        for pending in (self._pending_pages, self._pending_branches):
            for digest in sequence.hashes[sequence.published :]:
                if pending.get(digest) is sequence:
                    del pending[digest]
        for allocator, row in zip(self.allocators, sequence.rows, strict=True):
            allocator.release(row)
        sequence.rows, sequence.capacity, sequence.published = [], 0, 0

    def _announce(self, sequence: Sequence, match: PrefixMatch) -> None:
        """Choose a new prefill's checkpoints, and record what it will add to the prefix cache."""
        hashes = self._hash_up_to(sequence, self._hashable(sequence))
        for digest in hashes[match.hit :]:
            self._pending_pages.setdefault(digest, sequence)
        if self._bounded:
            room = min(each.max_checkpoints for each in self._bounded)
            prompt = (len(sequence.tokens), match.hit, match.branch)
            sequence.checkpoints = choose_checkpoints(*prompt, self.page_size, room)
        if match.branch:
            self._pending_branches.setdefault(hashes[match.branch - 1], sequence)

    def _hashable(self, sequence: Sequence) -> int:
        return (len(sequence.tokens) - self._overhang) // self.page_size

    def _hash_up_to(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The sequence's hashes, extended to cover at least so many pages."""
        hashes, size = sequence.hashes, self.page_size
        for index in range(len(hashes), pages):
            parent = hashes[-1] if hashes else hashlib.sha256(b"salt" + sequence.salt).digest()
            tokens = sequence.tokens[index * size : (index + 1) * size + self._overhang]
            hashes.append(hashlib.sha256(parent + array("i", tokens).tobytes()).digest())
        return hashes
