"""Gives sequences their pages, and finds the prefixes that are already cached."""

import hashlib
from array import array
from dataclasses import dataclass, field

from core.scheduler.page_pool import PagePool


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    salt: bytes
    """Sequences share pages only if their salts are equal."""
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    """For each full page, a hash of the salt and every token up to the page's end."""
    published: int = 0
    """How many of its pages the prefix cache knows."""


class KVCacheManager:
    def __init__(self, pages: int, page_size: int, prefix_caching: bool, overhang: int = 0) -> None:
        """With an `overhang`, a page's content depends on so many tokens beyond its end."""
        self._overhang = overhang
        self.pool = PagePool(pages)
        self.page_size = page_size
        self._prefix_caching = prefix_caching
        self._promised: dict[bytes, Sequence] = {}  # pages that a prefill under way will publish

    def match(self, sequence: Sequence, limit: int) -> tuple[list[int], Sequence | None]:
        """The cached pages among the first `limit` tokens, and who is computing the next one."""
        pages: list[int] = []
        for digest in self._hashes(sequence, 0, limit // self.page_size):
            page = self.pool.find(digest)
            if page is None:
                return pages, self._promised.get(digest)
            pages.append(page)
        return pages, None

    def admit(self, sequence: Sequence, matched: list[int], length: int) -> bool:
        """Take pages for `length` tokens, beginning with `matched`, or else take none."""
        needed = self._pages_for(length)
        if needed - sum(map(self.pool.is_held, matched)) > self.pool.free:
            return False
        for page in matched:
            self.pool.share(page)
        sequence.pages = matched + [self.pool.allocate() for _ in range(needed - len(matched))]
        sequence.published = len(matched)
        for digest in self._hashes(sequence, len(matched), self._hashable(sequence)):
            self._promised.setdefault(digest, sequence)
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Extend the pages to hold `length` tokens, if there are enough."""
        missing = self._pages_for(length) - len(sequence.pages)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.allocate())
        return True

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Let others find the full pages among the first `computed` tokens."""
        start, stop = sequence.published, min(computed // self.page_size, self._hashable(sequence))
        if start < stop:
            for index, digest in enumerate(self._hashes(sequence, start, stop), start):
                self.pool.publish(sequence.pages[index], digest)
                self._promised.pop(digest, None)
            sequence.published = stop

    def release(self, sequence: Sequence) -> None:
        for digest in sequence.hashes[sequence.published :]:
            if self._promised.get(digest) is sequence:
                del self._promised[digest]
        # Last page first: it is evicted first, since a page is no use without those before it.
        for page in reversed(sequence.pages):
            self.pool.release(page)
        sequence.pages, sequence.published = [], 0

    def _hashable(self, sequence: Sequence) -> int:
        return (len(sequence.tokens) - self._overhang) // self.page_size

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _hashes(self, sequence: Sequence, start: int, stop: int) -> list[bytes]:
        if not self._prefix_caching:
            return []
        hashes, size = sequence.hashes, self.page_size
        for index in range(len(hashes), stop):
            parent = hashes[-1] if hashes else hashlib.sha256(b"salt" + sequence.salt).digest()
            content = array(
                "i", sequence.tokens[index * size : (index + 1) * size + self._overhang]
            )
            hashes.append(hashlib.sha256(parent + content.tobytes()).digest())
        return hashes[start:stop]
