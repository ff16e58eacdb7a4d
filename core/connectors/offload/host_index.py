"""Which pages the ranks have in host memory."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from core.connectors.offload.jobs import Key


class HostIndex:
    """Keeps the host tier within its budget, by dropping the least recently used pages.

    A page that was loaded back is on the device too, so it is dropped before any other. The two
    tiers then hold nearly the sum of their sizes.
    """

    def __init__(self, budget: int, page_bytes: Sequence[int]) -> None:
        """The budget and each group's page size are in bytes, over all ranks."""
        self.budget, self.used = budget, 0
        self._page_bytes = page_bytes
        # A page is in one of these. The first two are in order of age.
        self._duplicates: OrderedDict[Key, None] = OrderedDict()
        self._only_copies: OrderedDict[Key, None] = OrderedDict()
        self._pinned: set[Key] = set()
        self._pinned_bytes = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._only_copies or key in self._duplicates or key in self._pinned

    def add(self, keys: Iterable[Key]) -> tuple[set[Key], list[Key]]:
        """Make pages the most recently used. Returns those that the ranks must now copy, and those
        that they must drop for them."""
        new, dropped = set[Key](), set[Key]()
        for key in keys:
            size = self._page_bytes[key[0]]
            if key in self._pinned or size > self.budget - self._pinned_bytes:
                continue
            if not self._unlist(key):
                self.used += size
                if key in dropped:  # just now, so the ranks still have it
                    dropped.remove(key)
                else:
                    new.add(key)
            self._only_copies[key] = None
            while self.used > self.budget:
                victim, _ = (self._duplicates or self._only_copies).popitem(last=False)
                self.used -= self._page_bytes[victim[0]]
                if victim in new:
                    new.remove(victim)
                else:
                    dropped.add(victim)
        return new, list(dropped)

    def pin(self, key: Key) -> None:
        """Keep a page, if it is here, while it is being loaded."""
        if self._unlist(key):
            self._pinned.add(key)
            self._pinned_bytes += self._page_bytes[key[0]]

    def unpin(self, key: Key, loaded: bool) -> None:
        """A page that could not be loaded is forgotten."""
        if key in self._pinned:
            self._pinned.remove(key)
            self._pinned_bytes -= self._page_bytes[key[0]]
            self._duplicates[key] = None
        if not loaded and self._unlist(key):
            self.used -= self._page_bytes[key[0]]

    def _unlist(self, key: Key) -> bool:
        """Take a page out of the order of eviction. Returns whether it was in it."""
        for pages in (self._only_copies, self._duplicates):
            if key in pages:
                del pages[key]
                return True
        return False
