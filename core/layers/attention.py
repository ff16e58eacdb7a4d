import math

import torch
from torch import Tensor

from core import ops
from core.attention import AttentionBackend, AttentionSpec, Batch, Cache, CacheSpec, attention
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.cache_scales import find_cache_scale, read_cache_scale
from core.layers.layer import Context, Layer
from core.layers.rotary import Rotary
from core.platforms import Platform


class CachingLayer(Layer):
    """A layer that keeps something of every token. `plan` sets `site`, whose spec has `cache`."""

    site: ops.Site
    cache: Cache

    def plan_cache(
        self,
        context: Context,
        name: str,
        *tensors: tuple[str, int, int],
        window: int | None = None,
        scaled_as: str = "",
    ) -> CacheSpec:
        """`scaled_as` has a letter for each tensor that takes the checkpoint's "k" or "v" scale."""
        dtype, block = context.precision.cache, name.rpartition(".")[0]
        self._scale_names: dict[str, str | None] = {tensor: None for tensor, _, _ in tensors}
        for tensor, letter in zip(list(self._scale_names), scaled_as, strict=False):
            self._scale_names[tensor] = find_cache_scale(
                context.checkpoint, block, letter, needed=dtype.startswith("float8")
            )
        return CacheSpec(tensors, dtype, context.platform.settings.block_size, window)

    def load(self, context: Context) -> None:
        self._scales = {
            tensor: read_cache_scale(context.checkpoint, name, context.precision.cache)
            for tensor, name in self._scale_names.items()
        }

    @property
    def backend(self) -> AttentionBackend:
        return self.site.implementation

    @property
    def page_bytes(self) -> int:
        """By the spec until a backend is bound, which may pad it."""
        spec: CacheSpec = self.site.spec.cache  # type: ignore[attr-defined]
        elements = sum(spec.page_size * heads * width for _, heads, width in spec.tensors)
        if hasattr(self.site, "implementation"):
            elements = sum(math.prod(shape) for shape in self.backend.page_shapes().values())
        return elements * getattr(torch, spec.dtype).itemsize

    def allocate(self, pages: int, platform: Platform) -> None:
        dtype = getattr(torch, self.backend.spec.cache.dtype)
        shapes = self.backend.page_shapes().items()
        tensors = {name: platform.zeros((pages, *shape), dtype) for name, shape in shapes}
        self.cache = Cache(tensors, self._scales)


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
        queries, keys = context.split_heads(self.heads, self.kv_heads)
        shape = (queries.width, keys.width, self.head_dim)
        rope = (self.rotary.width, self.rotary.interleaved) if self.rotary else (0, False)
        if self.rotary:
            self.rope = self.rotary.site(context, *shape)
        tensors = [(each, keys.width, self.head_dim) for each in "kv"]
        cache = self.plan_cache(context, name, *tensors, window=self.window, scaled_as="kv")
        spec = AttentionSpec(context.dtype, *shape, self.scale, cache, *rope)
        self.site = context.site(attention, spec)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """Takes each as [tokens, heads, head_dim], and returns [tokens, heads * head_dim]."""
        heartbeat.tick()  # a model need not have a `Stack` to show its progress
        if rotary := self.rotary:
            if self.backend.rotates:
                return self.site.run(batch, self.cache, q, k, v, rotary.table).flatten(1)
            q, k = self.rope.run(q, k, batch.positions, rotary.table, rotary.interleaved)
        return self.site.run(batch, self.cache, q, k, v).flatten(1)
