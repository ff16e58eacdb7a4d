from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from core.step.schedule import NULL_PAGE


class PagePool:
    """The reference-counted pages 1 to `size` of one cache group.

    A full page can be published under a hash of its content. It then stays findable after its last
    holder has released it, until its memory is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * (size + 1)
        self._unused = list(range(size, NULL_PAGE, -1))  # a stack, so few pages are ever touched
        # Published pages that nobody holds, oldest first. The demoted ones are evicted first.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._demoted: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.drafted: set[int] = set()
        """The pages that a draft model has filled too, for `DraftBacklog`."""
        self.on_evict: Callable[[int, bytes], None] | None = None
        """Called with each evicted page and its hash, unless the page was demoted."""

    @property
    def free(self) -> int:
        return len(self._unused) + len(self._cached) + len(self._demoted)

    def is_held(self, page: int) -> bool:
        return self._ref_counts[page] > 0

    def find(self, digest: bytes) -> int:
        """The page that is published under this hash, or the null page."""
        return self._by_hash.get(digest, NULL_PAGE)

    def oldest(self, count: int) -> list[tuple[int, bytes]]:
        """The pages that `on_evict` will be given next, with their hashes."""
        return [(page, self._hashes[page]) for page in islice(self._cached, count)]

    def allocate(self) -> int:
        """Take an unused page or, failing that, evict a published one."""
        if self._unused:
            page = self._unused.pop()
        else:
            victims = self._demoted or self._cached
            page, _ = victims.popitem(last=False)
            del self._by_hash[digest := self._hashes.pop(page)]
            if self.on_evict and victims is self._cached:
                self.on_evict(page, digest)
        self._ref_counts[page] = 1
        self.drafted.discard(page)
        return page

    def acquire(self, page: int) -> None:
        self._cached.pop(page, None)
        self._demoted.pop(page, None)
        self._ref_counts[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        """Make a held page findable. It replaces an equal page that nobody holds."""
        if equal := self._by_hash.get(digest):
            if self.is_held(equal):
                return
            self.acquire(equal)
            del self._hashes[equal]
            self.release(equal)
        self._by_hash[digest] = page
        self._hashes[page] = digest

    def release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        if page in self._hashes:
            self._cached[page] = None
        else:
            self._unused.append(page)

    def unpublish_all(self) -> None:
        """Make no page findable. Those that are held stay with their holders."""
        self._unused += [*self._cached, *self._demoted]
        for table in (self._cached, self._demoted, self._by_hash, self._hashes):
            table.clear()

    def demote(self, page: int) -> None:
        """Mark a cached page as unlikely to be used again."""
        if page in self._cached:
            del self._cached[page]
            self._demoted[page] = None
