"""The layers of attention over a window and a compressed cache."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from core.attention import (
    AttentionBackend,
    Batch,
    Cache,
    CacheSpec,
    CompressedSpec,
    CompressSpec,
    compress,
    compressed_attention,
)
from core.errors import StartupError
from core.layers.caching import CachingLayer
from core.layers.layer import Context
from core.layers.rotary import Rotary
from core.ops import Site


class Compressor(CachingLayer):
    """A layer that pools every `ratio` tokens into one entry of a `CompressedAttention`'s cache.
    The unfinished entry is a request's state.

    Channels are pooled apart, so one layer serves several compressors of a checkpoint.
    """

    cache_shares = ()

    def __init__(self, biases: Mapping[str, int], ratio: int, *, overlap: bool) -> None:
        """`biases` names each compressor's position bias, a tensor of the parent module, with the
        width of its entries. With `overlap`, an entry also pools the group before its own."""
        super().__init__()
        if ratio < 2:
            raise StartupError(f"A compression ratio must be at least 2, not {ratio}.")
        self.biases, self.ratio, self.overlap = biases, ratio, overlap

    def plan(self, context: Context, name: str) -> None:
        parent, sides = name.rpartition(".")[0], 1 + self.overlap
        self._shapes = {f"{parent}.{n}": (self.ratio, sides * w) for n, w in self.biases.items()}
        for tensor, shape in self._shapes.items():
            context.checkpoint.expect(tensor, shape)
        width = sum(self.biases.values())
        cache = CacheSpec((("state", 3 * sides, width),), "float32", 1, per_request=True)
        spec = CompressSpec(context.dtype, width, self.ratio, self.overlap, cache)
        self.site = context.site(compress, spec)

    def load(self, context: Context) -> None:
        self._scales = {"state": 1.0}
        biases = (context.read_tensor(*each, torch.float32) for each in self._shapes.items())
        sides = [each.view(self.ratio, 1 + self.overlap, -1) for each in biases]
        self._bias = torch.cat(sides, dim=2).flatten(1)

    def forward(self, values: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        """Both hold the compressors' channels side by side; with `overlap`, all their first halves
        and then all their second. Returns the entries, at the tokens that complete them."""
        return self.site.run(batch, self.cache, values, logits, self._bias)


class _Storage(AttentionBackend):
    """The backend of a cache in the default layout that another backend reads and writes."""

    captures_prepare = splits_itself = True

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        return cache.tensors["kv"]


class _Entries(CachingLayer):
    """The compressed cache of a `CompressedAttention`. It is a layer of its own, with no kernel,
    since its pages belong to another cache group than the window's."""

    cache_shares = ()

    def describe(self, spec: CompressedSpec) -> None:
        self.site = Site(compressed_attention, structs.replace(spec, cache=spec.entries))
        self.site.run = self.site.implementation = _Storage(self.site.spec)

    def load(self, context: Context) -> None:
        self._scales = {}  # it has the window's


class CompressedAttention(CachingLayer):
    """Attention in which one vector is every head's key and value. A query sees a window of tokens,
    an entry for every `ratio` tokens so far, and a sink.

    Only the model's own batch has the other groups' batches, so this window must be the model's
    first cache group: no layer may have a full cache or a smaller window.
    """

    cache_shares = ()

    def __init__(
        self,
        heads: int,
        groups: int,
        head_dim: int,
        *,
        rotary: Rotary,
        window: int,
        sinks: str,
        ratio: int = 0,
        top_k: int = 0,
    ) -> None:
        """Ranks divide the heads by `groups`, as if those were KV heads. `sinks` names the parent
        module's tensor [heads]. With no `ratio` there are no entries, and with `top_k` a query sees
        only those that an indexer chose."""
        super().__init__()
        if window < 1:
            raise StartupError(f"An attention window must be positive, not {window}.")
        self.heads, self.groups, self.head_dim, self.rotary = heads, groups, head_dim, rotary
        self.window, self.sinks, self.ratio, self.top_k = window, sinks, ratio, top_k
        self.entries = _Entries() if ratio else None

    def plan(self, context: Context, name: str) -> None:
        self._share, vector = (
            context.split_heads(self.heads, self.groups)[0],
            ("kv", 1, self.head_dim),
        )
        self._sinks_name = f"{name.rpartition('.')[0]}.{self.sinks}"
        context.checkpoint.expect(self._sinks_name, (self.heads,))
        spec = CompressedSpec(
            context.dtype,
            heads=self._share.width,
            head_dim=self.head_dim,
            rotary_dim=self.rotary.width,
            scale=self.head_dim**-0.5,
            cache=self.plan_cache(context, name, vector, window=self.window),
            entries=self.plan_cache(context, name, vector, ratio=self.ratio)
            if self.ratio
            else None,
            top_k=self.top_k,
        )
        self.site = context.site(compressed_attention, spec)
        if self.entries:
            self.entries.describe(spec)

    def load(self, context: Context) -> None:
        super().load(context)
        self._sinks = context.read_tensor(
            self._sinks_name, (self.heads,), torch.float32, self._share
        )

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        entries: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """q [tokens, heads, head_dim], kv and the new `entries` [tokens, head_dim] are all rotated
        already. Returns q's shape, with the rotation undone."""
        pages = self.entries.cache.tensors["kv"] if self.entries else None
        compressed = (pages, entries, selected)
        return self.site.run(batch, self.cache, q, kv, self._sinks, self.rotary.table, *compressed)
