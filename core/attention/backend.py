"""A layer's cache, and the interface of the kernels that read and write it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from core.step.batch import Batch

_MOST_SCORES = 1 << 24


@dataclass(frozen=True)
class Cache:
    """The tensors of one layer's cache, with their scales."""

    tensors: Mapping[str, Tensor]
    """Each is [pages, *the backend's page shape]."""
    scales: Mapping[str, float]
    """A value is divided by its tensor's scale, and saturates. All are 1 unless the cache is
    fp8."""

    def write(self, name: str, slots: Tensor, values: Tensor) -> None:
        """Store `values` at `slots`, in a tensor that has the default layout."""
        stored = self.tensors[name].flatten(0, 1)
        limit = torch.finfo(stored.dtype).max
        stored[slots] = (values.float() / self.scales[name]).clamp(-limit, limit).to(stored.dtype)

    def read(self, name: str, pages: Tensor, length: int) -> Tensor:
        """The first `length` tokens in `pages` of a tensor in the default layout, as fp32."""
        stored = self.tensors[name]
        used = pages[: -(-length // stored.shape[1])]
        return stored[used].flatten(0, 1)[:length].float() * self.scales[name]


class CacheSpec(Struct, frozen=True):
    """A description of what a layer caches, from which its cache group follows."""

    tensors: tuple[tuple[str, int, int], ...]
    """The name, heads and width of each tensor in a cache entry."""
    dtype: str
    page_size: int
    """The entries in a page."""
    window: int | None = None
    """How many of the latest tokens a query sees, itself included. Older pages are
    released, so their entries in the page table may point at another request's values."""
    ratio: int = 1
    """How many tokens make one entry. Only the last of them has a slot outside the null page."""
    per_request: bool = False
    """Whether an entry is a request's whole recurrent state. A page then holds one, as a slot."""

    def __str__(self) -> str:
        if self.per_request:
            return f"{self.dtype},state"
        window = f",window={self.window}" if self.window else ""
        ratio = f",ratio={self.ratio}" if self.ratio > 1 else ""
        return f"{self.dtype},page={self.page_size}{window}{ratio}"


class AttentionBackend(ABC):
    """A kernel that reads and writes a cache, and owns its layout. One instance serves all the
    layers that share a spec."""

    rotates = False
    """Whether it applies the spec's rope itself, as it writes the cache. It is then given queries
    and keys unrotated, and the `rope` op's table as a last input."""
    absorbs = False
    """For `mla`: whether it applies the layer's expansion itself, and so may run a prefill in
    expanded form. It is then given queries [tokens, heads, key_dim], and before any rope table the
    expansion [heads, key_dim + value_dim, latent_dim]. It returns [tokens, heads, value_dim]."""
    layout: str | None = None
    """Backends that name the same layout read each other's cache and take the same inputs. They
    may then share a site, each serving the steps that it is fastest at."""

    captures_prepare = False
    """Whether a graph may capture `prepare` for a batch with no prefills. It must then only launch
    work on the device, with no upload and no read."""

    splits_itself = False
    """Whether a step with prefills may capture `__call__`, which then reads only the batch's
    `token_ids`, `positions` and `slots`, and does the rest through `Batch.outside_graph`. Otherwise
    the whole call runs between the graphs, and its result is copied."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        cache: CacheSpec = self.spec.cache
        return {name: (cache.page_size, heads, width) for name, heads, width in cache.tensors}

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Compute what the layers of one step share. Runs before each step, outside any capture,
        so whatever a captured call reads must be written into the same tensors every time."""

    @abstractmethod
    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        """Update the cache with the batch's tokens, and return the layer's output."""


class HostSideBackend(AttentionBackend):
    """The base of the reference backends, which loop over requests in Python and so cannot be
    captured."""

    def prepare(self, batch: Batch) -> None:
        tables = (batch.page_table[row] for row in batch.rows.tolist())
        spans = pairwise(batch.query_starts.tolist())
        self._requests = list(zip(tables, batch.context_lens.tolist(), spans, strict=True))

    def requests(self, heads: int) -> Iterator[tuple[Tensor, int, list[slice]]]:
        """Each request's pages, its length, and its tokens in spans whose scores stay small."""
        for pages, length, (start, stop) in self._requests:
            step = max(1, _MOST_SCORES // (heads * max(1, length)))
            yield (
                pages,
                length,
                [slice(at, min(at + step, stop)) for at in range(start, stop, step)],
            )
