import math

import torch
from torch import Tensor

from core import ops
from core.attention import AttentionBackend, AttentionSpec, Batch, Cache, CacheSpec, attention
from core.errors import StartupError
from core.layers.layer import Context, Layer
from core.layers.rotary import Rotary
from core.platforms import Platform


class CachingLayer(Layer):
    """A layer that keeps something of every token. `plan` sets `site`, whose spec has `cache`."""

    site: ops.Site
    cache: Cache

    @property
    def backend(self) -> AttentionBackend:
        return self.site.implementation

    @property
    def page_bytes(self) -> int:
        elements = sum(math.prod(shape) for shape in self.backend.page_shapes().values())
        return elements * getattr(torch, self.backend.spec.cache.dtype).itemsize

    def allocate(self, pages: int, platform: Platform) -> None:
        dtype = getattr(torch, self.backend.spec.cache.dtype)
        shapes = self.backend.page_shapes().items()
        self.cache = {name: platform.zeros((pages, *shape), dtype) for name, shape in shapes}


class Attention(CachingLayer):
    """Rotates q and k if there is a `rotary`, caches k and v, and attends causally."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        rotary: Rotary | None = None,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise StartupError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly.")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.rotary, self.window = rotary, window
        self.scale = float(head_dim**-0.5 if scale is None else scale)

    def plan(self, context: Context, name: str) -> None:
        shape = (self.heads, self.kv_heads, self.head_dim)
        if rotary := self.rotary:
            spec = ops.RopeSpec(context.dtype, *shape, rotary.width, rotary.interleaved)
            self.rope = context.site(ops.rope, spec)
        cache = CacheSpec(
            tensors=(("k", self.kv_heads, self.head_dim), ("v", self.kv_heads, self.head_dim)),
            dtype=context.precision.cache,
            page_size=context.platform.settings.block_size,
            window=self.window,
        )
        self.site = context.site(attention, AttentionSpec(context.dtype, *shape, self.scale, cache))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """Takes each as [tokens, heads, head_dim], and returns [tokens, heads * head_dim]."""
        if rotary := self.rotary:
            q, k = self.rope.run(q, k, batch.positions, rotary.table, rotary.interleaved)
        return self.site.run(batch, self.cache, q, k, v).flatten(1)
