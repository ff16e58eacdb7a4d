"""Paged attention, and the op that prepares its inputs."""

from typing import Any

import torch
from torch import Tensor

from core.attention import AdvanceSpec, AttentionBackend, AttentionSpec, Batch, Cache
from core_cpu.abi import ELEMENTS
from core_cpu.launch import as_heads, contiguous, empty, launch
from core_cpu.library import native


def request_arguments(batch: Batch) -> tuple[Tensor | int, ...]:
    """The arguments by which attention kernels find each request's tokens and pages."""
    table, rows = batch.page_table, batch.rows
    return table, table.stride(0), rows, batch.query_starts, batch.context_lens, rows.numel()


def advance(
    batch: Batch, tokens: Tensor, computed: Tensor, last_position: int, spec: AdvanceSpec
) -> None:
    launch(
        "advance",
        *(batch.token_ids, batch.positions, batch.slots, *request_arguments(batch), spec.page_size),
        *(tokens, tokens.stride(0), computed, computed.numel() - 1, last_position),
    )


class PagedAttention(AttentionBackend):
    """The native backend of the `attention` op, for prefill and decode alike."""

    spec: AttentionSpec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        """A vector of keys holds different tokens, so a score needs no sum across lanes."""
        heads, width, lanes = self.spec.kv_heads, self.spec.head_dim, native().LANES
        size = self.spec.cache.page_size
        return {
            "k": (heads, size // lanes, width, lanes),
            "v": (heads, size, -(-width // lanes) * lanes),
        }

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, tokens, (q, k, v) = self.spec, batch.slots.numel(), inputs[:3]
        stored = (cache.tensors["k"], cache.tensors["v"], ELEMENTS[spec.cache.dtype])
        layout = (spec.kv_heads, spec.head_dim, spec.cache.page_size)
        scales = (cache.scales["k"], cache.scales["v"])
        if k is not None:  # a layer that shares another layer's KV writes nothing
            k, v = (as_heads(x, (tokens, spec.kv_heads, spec.head_dim)) for x in (k, v))
            new = (k, k.stride(0), v, v.stride(0), batch.slots, tokens)
            launch("write_cache", *stored, *new, *layout, *scales)
        if q is None:
            return k.new_empty(0)

        q = as_heads(q, (tokens, spec.heads, spec.head_dim))
        window, chunk = (0, spec.cache.window) if spec.chunked else (spec.cache.window, 0)
        sinks = contiguous(inputs[3], width=spec.heads) if spec.sinks else None
        selected = contiguous(inputs[-1], torch.int32, spec.top_blocks) if spec.top_blocks else None
        out = empty(q.shape)
        two_way = spec.two_way and batch.span_ends is not None
        kernel: Any = ("two_way_attention", batch.span_ends) if two_way else ("attention",)
        launch(
            *kernel,
            *(out, q, q.stride(0), *stored, *request_arguments(batch), spec.heads, *layout),
            *(window, chunk, sinks, spec.soft_cap, spec.scale, *scales),
            *(selected, spec.block_size, spec.top_blocks),
        )
        return out
