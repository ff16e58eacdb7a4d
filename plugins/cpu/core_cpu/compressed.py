"""Attention over a window and a compressed cache, with the ops that prepare its inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, CompressedSpec, CompressSpec
from core.ops import NormRopeSpec
from core_cpu.abi import ELEMENTS
from core_cpu.attention import request_arguments
from core_cpu.launch import as_rows, contiguous, empty, launch


def norm_rope(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    positions: Tensor,
    table: Tensor,
    spec: NormRopeSpec,
) -> list[Tensor]:
    positions, outputs = contiguous(positions, torch.int32), []
    for x, weight, heads in zip(inputs, weights, spec.tensors, strict=True):
        outputs.append(out := empty((positions.numel(), heads.count, heads.width)))
        rows = as_rows(x, heads.count * heads.width).view(len(out), -1)
        rope = (positions, heads.ratio, table, spec.rotary_dim)
        norm = (weight, heads.normed, spec.eps)
        launch("norm_rope", out, rows, rows.stride(0), *norm, *rope, *out.shape)
    return outputs


class Compressor(AttentionBackend):
    """The native backend of the `compress` op."""

    spec: CompressSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, tokens = self.spec, batch.slots.numel()
        channels, out = spec.width * (1 + spec.overlap), empty((tokens, spec.width))
        values, logits = (as_rows(x, channels).view(tokens, channels) for x in inputs[:2])
        launch(
            "compress",
            *(out, cache.tensors["state"], batch.initial_slots, batch.slots, batch.query_starts),
            *(batch.positions, batch.rows.numel(), values, values.stride(0)),
            *(logits, logits.stride(0), contiguous(inputs[2]).view(spec.ratio, channels)),
            *(spec.width, spec.ratio, spec.overlap),
        )
        return out


class CompressedAttention(AttentionBackend):
    """The native backend of the `compressed_attention` op. Both caches have the default layout."""

    spec: CompressedSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, kv, sinks, table, entry_pages, new_entries, selected = inputs
        spec, tokens, scale = self.spec, batch.slots.numel(), cache.scales["kv"]
        element = ELEMENTS[spec.cache.dtype]

        def write(pages: Tensor, x: Tensor, slots: Tensor) -> None:
            rows = as_rows(x, spec.head_dim).view(tokens, spec.head_dim)
            launch("write_rows", pages, element, rows, rows.stride(0), slots, *rows.shape, scale)

        write(cache.tensors["kv"], kv, batch.slots)
        entries: tuple[Any, ...] = (None, None, 0, 0)
        if spec.entries:
            own = spec.entry_batch(batch)
            write(entry_pages, new_entries, own.slots)
            entries = (
                entry_pages,
                own.page_table,
                own.page_table.stride(0),
                spec.entries.page_size,
            )
        if selected is not None:
            selected = contiguous(selected, torch.int32).view(tokens, spec.top_k)
        out = empty((tokens, spec.heads, spec.head_dim))
        launch(
            "compressed_attention",
            *(out, contiguous(q).view(out.shape), contiguous(sinks, width=spec.heads)),
            *(batch.positions, table, spec.rotary_dim, cache.tensors["kv"], element),
            *(*request_arguments(batch), spec.cache.page_size, spec.cache.window),
            *(spec.heads, spec.head_dim, spec.scale, scale),
            *(*entries, spec.entries.ratio if spec.entries else 0, selected, spec.top_k),
        )
        return out
