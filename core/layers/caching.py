"""The base class of the layers that have a cache."""

import math
from typing import Any

import torch

from core import ops
from core.attention import AttentionBackend, Batch, Cache, CacheSpec
from core.errors import StartupError
from core.layers.cache_scales import find_cache_scale, read_cache_scale
from core.layers.layer import Context, Layer
from core.parallel.shares import Share
from core.platforms import Platform
from core.step.cache_group import CacheGroup


class CachingLayer(Layer):
    """A layer that remembers earlier tokens. Its `plan` sets `site`, whose spec has a `cache`."""

    site: ops.Site
    cache: Cache
    cache_shares: tuple[Share, ...] | None = None
    """This rank's ranges, in order, of the dimension along which TP shards the cache. They are
    empty if every rank has all of it. With None, pages move only between equal TP sizes."""

    def plan_cache(
        self,
        context: Context,
        name: str,
        *tensors: tuple[str, int, int],
        window: int | None = None,
        scaled_as: str = "",
        ratio: int = 1,
    ) -> CacheSpec:
        """Describe a paged cache with an entry for every `ratio` tokens.

        `scaled_as` says which of the checkpoint's fp8 scales each tensor uses, in order: "kv" gives
        k_scale to the first and v_scale to the second.
        """
        dtype, block = context.precision.cache, name.rpartition(".")[0]
        page_size = context.platform.settings.block_size
        if page_size % ratio and ratio % page_size:
            raise StartupError(
                f"{name} caches one entry for {ratio} tokens, so --block-size must divide {ratio} "
                f"or be a multiple of it, and {page_size} is neither."
            )
        self._scale_names: dict[str, str | None] = {tensor: None for tensor, _, _ in tensors}
        for tensor, letter in zip(list(self._scale_names), scaled_as, strict=False):
            self._scale_names[tensor] = find_cache_scale(
                context.checkpoint, block, letter, needed=dtype.startswith("float8")
            )
        return CacheSpec(tensors, dtype, max(1, page_size // ratio), window, ratio)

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
        """The size of a page. It follows the spec until a backend is bound, which may pad it."""
        spec = _cache_spec(self)
        elements = sum(spec.page_size * heads * width for _, heads, width in spec.tensors)
        if hasattr(self.site, "implementation"):
            elements = sum(math.prod(shape) for shape in self.backend.page_shapes().values())
        return elements * getattr(torch, spec.dtype).itemsize

    def allocate(self, pages: int, platform: Platform) -> None:
        dtype = getattr(torch, self.backend.spec.cache.dtype)
        shapes = self.backend.page_shapes().items()
        tensors = {name: platform.zeros((pages, *shape), dtype) for name, shape in shapes}
        self.cache = Cache(tensors, self._scales)


def _cache_spec(layer: CachingLayer) -> CacheSpec:
    return layer.site.spec.cache  # type: ignore[attr-defined]


def cache_group(layer: CachingLayer) -> CacheGroup:
    """The group that a planned layer belongs to."""
    spec = _cache_spec(layer)
    if spec.per_request:
        return CacheGroup("state")
    if spec.ratio > 1:
        return CacheGroup("compressed", ratio=spec.ratio)
    return CacheGroup("window", spec.window) if spec.window else CacheGroup()


def pass_own_batch(layer: CachingLayer) -> None:
    """From now on, replace any `Batch` in a call of the layer with that of its cache group.

    A model therefore passes one batch to all its layers, whatever they cache.
    """
    group = cache_group(layer)

    def own(value: Any) -> Any:
        return value.groups.get(group, value) if isinstance(value, Batch) else value

    def replace_batch(_: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}

    layer.register_forward_pre_hook(replace_batch, with_kwargs=True)
