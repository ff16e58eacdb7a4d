from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct
from torch import Tensor

from core.attention.batch import Batch

Cache = dict[str, Tensor]
"""One layer's cache. Each tensor is [pages, *the backend's page shape]."""


class CacheSpec(Struct, frozen=True):
    """What a layer keeps of each token. One page table serves every layer and tensor."""

    tensors: tuple[tuple[str, int, int], ...]
    """Each one's name, heads and width."""
    dtype: str
    page_size: int
    window: int | None = None
    """How many of the latest tokens a query sees, itself included."""

    def __str__(self) -> str:
        window = f",window={self.window}" if self.window else ""
        return f"{self.dtype},page={self.page_size}{window}"


class AttentionBackend(ABC):
    """Owns the cache's layout. One instance serves all the layers that share a spec."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        cache: CacheSpec = self.spec.cache
        return {name: (cache.page_size, heads, width) for name, heads, width in cache.tensors}

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Compute what the layers of one step share. Runs before each step, outside any capture,
        so whatever a captured call reads must be written into the same tensors every time."""

    @abstractmethod
    def __call__(self, batch: Batch, cache: Cache, *inputs: Tensor) -> Tensor:
        """Write the batch's tokens to the cache, then attend over it."""
