from collections import OrderedDict

from core.step.schedule import NULL_PAGE


class PagePool:
    """Reference-counted pages 1..size. A full page can be published under a hash of its content,
    and then stays findable after its last holder is gone, until its memory is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        self._blank = list(range(size, NULL_PAGE, -1))  # a stack, so few pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unheld, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def allocate(self) -> int:
        """A blank page or, failing that, the published one least recently used."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._by_hash:
            self._by_hash[digest] = page
            self._hashes[page] = digest

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._hashes:
            self._idle[page] = None
        else:
            self._blank.append(page)
