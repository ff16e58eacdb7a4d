from typing import Any

import torch
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, IndexSpec, LatentSpec
from core_cpu.abi import ELEMENTS
from core_cpu.attention import requests_of
from core_cpu.launch import by_row, dense, empty, launch


class _RowCache(AttentionBackend):
    """One row per token, padded to whole vectors."""

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        cache = self.spec.cache
        return {name: (cache.page_size, -(-width // 16) * 16) for name, _, width in cache.tensors}

    def _write(self, batch: Batch, cache: Cache, *inputs: Tensor) -> int:
        """Returns the cache's element."""
        element, tokens = ELEMENTS[self.spec.cache.dtype], batch.slots.numel()
        for (name, _, width), x in zip(self.spec.cache.tensors, inputs, strict=True):
            rows = by_row(x, width).view(tokens, width)
            new = (rows, rows.stride(0), batch.slots, tokens, width)
            launch("write_rows", cache.tensors[name], element, *new, cache.scales[name])
        return element


class LatentAttention(_RowCache):
    spec: LatentSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (q_latent, q_rope, latents, keys, selected) = self.spec, inputs
        element = self._write(batch, cache, latents, keys)
        out = empty((batch.slots.numel(), spec.heads, spec.latent_dim))
        launch(
            "latent_attention",
            *(out, dense(q_latent).view(out.shape), dense(q_rope, width=spec.rope_dim)),
            *(cache.tensors["latent"], cache.tensors["rope"], element),
            *((None, 0) if selected is None else (dense(selected, torch.int32), selected.shape[1])),
            *(
                *requests_of(batch),
                spec.cache.page_size,
                spec.heads,
                spec.latent_dim,
                spec.rope_dim,
            ),
            *(spec.scale, cache.scales["latent"], cache.scales["rope"]),
        )
        return out


class Indexer(_RowCache):
    spec: IndexSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (q, keys, weights, top_k) = self.spec, inputs
        element = self._write(batch, cache, keys)
        out = empty((batch.slots.numel(), top_k), torch.int32)
        launch(
            "select_tokens",
            *(out, dense(q, width=spec.head_dim), dense(weights, width=spec.heads)),
            *(cache.tensors["key"], element, top_k),
            *(*requests_of(batch), spec.cache.page_size, spec.heads, spec.head_dim),
        )
        return out
