"""Multi-head latent attention, and the indexers of sparse attention."""

from typing import Any

import torch
from torch import Tensor

from core.attention import AttentionBackend, Batch, BlockIndexSpec, Cache, IndexSpec, LatentSpec
from core_cpu.abi import ELEMENTS
from core_cpu.attention import request_arguments
from core_cpu.launch import as_heads, as_rows, contiguous, empty, launch


class _RowCache(AttentionBackend):
    """The base of backends that cache one row per token, padded to whole vectors."""

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        cache = self.spec.cache
        return {name: (cache.page_size, -(-width // 16) * 16) for name, _, width in cache.tensors}

    def _write(self, batch: Batch, cache: Cache, *inputs: Tensor) -> int:
        """Cache the step's rows, and return the `Element` number of the cache's dtype."""
        element, tokens = ELEMENTS[self.spec.cache.dtype], batch.slots.numel()
        for (name, _, width), x in zip(self.spec.cache.tensors, inputs, strict=True):
            rows = as_rows(x, width).view(tokens, width)
            new = (rows, rows.stride(0), batch.slots, tokens, width)
            launch("write_rows", cache.tensors[name], element, *new, cache.scales[name])
        return element


class LatentAttention(_RowCache):
    """The native backend of the `mla` op."""

    spec: LatentSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (q_latent, q_rope, latents, keys, selected) = self.spec, inputs
        element = self._write(batch, cache, latents, keys)
        top_k = 0
        if selected is not None:
            selected, top_k = contiguous(selected, torch.int32), selected.shape[1]
        out = empty((batch.slots.numel(), spec.heads, spec.latent_dim))
        launch(
            "latent_attention",
            *(out, contiguous(q_latent).view(out.shape), contiguous(q_rope, width=spec.rope_dim)),
            *(cache.tensors["latent"], cache.tensors["rope"], element),
            *(selected, top_k, *request_arguments(batch)),
            *(spec.cache.page_size, spec.heads, spec.latent_dim, spec.rope_dim),
            *(spec.scale, cache.scales["latent"], cache.scales["rope"]),
        )
        return out


class Indexer(_RowCache):
    """The native backend of the `indexer` op."""

    spec: IndexSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (q, keys, weights, top_k) = self.spec, inputs
        element = self._write(batch, cache, keys)
        out = empty((batch.slots.numel(), top_k), torch.int32)
        launch(
            "select_tokens",
            *(out, contiguous(q, width=spec.head_dim), contiguous(weights, width=spec.heads)),
            *(cache.tensors["key"], element, top_k),
            *(*request_arguments(batch), spec.cache.page_size, spec.heads, spec.head_dim),
            *(batch.positions, spec.cache.ratio),
        )
        return out


class BlockIndexer(_RowCache):
    """The native backend of the `block_indexer` op."""

    spec: BlockIndexSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (q, keys), tokens = self.spec, inputs, batch.slots.numel()
        element = self._write(batch, cache, keys)
        q = as_heads(q, (tokens, spec.heads, spec.head_dim))
        out = empty((tokens, spec.heads, spec.top_blocks), torch.int32)
        launch(
            "select_blocks",
            *(out, q, q.stride(0), cache.tensors["key"], element, *request_arguments(batch)),
            *(spec.cache.page_size, spec.heads, spec.head_dim),
            *(spec.block_size, spec.top_blocks, spec.local_blocks),
        )
        return out
