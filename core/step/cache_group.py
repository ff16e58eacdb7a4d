from typing import Literal

from msgspec import Struct

CacheKind = Literal["full", "compressed", "window", "state"]


class CacheGroup(Struct, frozen=True):
    """Identifies the layers with one kind of cache, which share a page pool and a page table."""

    kind: CacheKind = "full"
    window: int = 0
    """For the window kind: how many of the latest tokens a query sees, itself included."""
    ratio: int = 1
    """For the compressed kind: how many tokens make one cache entry."""

    def __str__(self) -> str:
        size = self.window or (self.ratio if self.kind == "compressed" else 0)
        return f"{self.kind}-{size}" if size else self.kind

    @property
    def grows(self) -> bool:
        """Whether a request's share grows with its length. Windows and states are bounded."""
        return self.kind in ("full", "compressed")

    def tokens_per_page(self, page_size: int) -> int:
        """A page covers `page_size` tokens in every group, unless one entry alone covers more."""
        return max(page_size, self.ratio)
