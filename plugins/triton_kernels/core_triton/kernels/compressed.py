"""Flash attention over a window and a compressed cache.

A program takes some heads of one token, since each token has its own window and its own selection.
Its keys are the window's and then the entries, and a decode splits them as `flash` does.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, CompressedSpec
from core_triton import device
from core_triton.kernels import flash
from core_triton.kernels.attention import MERGED_VALUES, merge_splits, split_count
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, register_limit
from core_triton.kernels.norm_rope import rotate_last
from core_triton.kernels.numerics import Format, dot, format_of, view_fp8, widen
from core_triton.kernels.ragged import find_request
from core_triton.kernels.rotary import Transfer, transfer


@dataclass(frozen=True)
class _Shape:
    """The sizes of a `CompressedSpec`, as a compile-time constant."""

    heads: int
    dim: int
    padded_dim: int
    rotary: int
    window: int
    page: int
    ratio: int
    entry_page: int
    top_k: int
    format: Format | None


@kernel
def cache_vectors(
    window: tl.tensor,
    kv: tl.tensor,
    slots: tl.pi32_t,
    entries: tl.tensor,
    new_entries: tl.tensor,
    entry_slots: tl.pi32_t,
    tokens: tl.int32,
    scale: tl.float32,
    SHAPE: tl.constexpr,
) -> None:
    """Both caches are taken as rows, one for each slot."""
    if tl.program_id(1) == 0:
        step = (tokens, slots, slots, kv)
        transfer(window, kv, SHAPE.width, 0, scale, step, tl.program_id(0), SHAPE)
    elif entries is not None:
        step = (tokens, entry_slots, slots, kv)
        transfer(entries, new_entries, SHAPE.width, 0, scale, step, tl.program_id(0), SHAPE)


@triton.jit
def _attend_range(
    state: tl.tuple,
    queries: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    score_scale: tl.tensor,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Go on with a softmax over those positions of a cache, or over those items of `listed`."""
    FORMAT: tl.constexpr = S.format
    dim = tl.arange(0, S.padded_dim)[None, :]
    for offset in range(start, stop, KEYS):
        index = offset + tl.arange(0, KEYS)
        at = tl.minimum(index, stop - 1)  # the tail reads a real key again, and needs no mask
        if listed is not None:
            at = tl.maximum(tl.load(listed + at), 0)
        slot = tl.load(pages + at // PAGE).to(tl.int64) * PAGE + at % PAGE
        stored = tl.load(cache + slot[:, None] * S.dim + dim, dim < S.dim, 0.0)
        kv = widen(stored, FORMAT, queries.dtype)
        scores = dot(queries, tl.trans(kv), tl.full((queries.shape[0], KEYS), 0, tl.float32))
        scores = tl.where((index < stop)[None, :], scores * score_scale, float("-inf"))
        state = flash.accumulate(state, scores, kv)
    return state


@kernel
def attend_compressed(
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    counters: tl.pi32_t,
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    sinks: tl.tensor,
    table: tl.tensor,
    selected: tl.pi32_t,
    positions: tl.pi32_t,
    query_starts: tl.pi32_t,
    context_lens: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    entry_table: tl.pi32_t,
    requests: tl.int32,
    table_width: tl.int32,
    entry_table_width: tl.int32,
    merges: tl.int32,
    score_scale: tl.float32,
    value_scale: tl.float32,
    S: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (S.heads + ROWS - 1) // ROWS  # adjacent, as they read the same keys
    token, split, splits = tl.program_id(0) // BLOCKS, tl.program_id(2), tl.num_programs(2)
    request, _, count, offset = find_request(query_starts, requests, token, 1, 1, 0)
    row, position = tl.load(rows + request).to(tl.int64), tl.load(positions + token)
    length = tl.load(context_lens + request) - count + offset + 1
    near = tl.minimum(length, S.window)
    total = near
    if entries is not None:
        far = (position + 1) // S.ratio
        total += tl.minimum(far, S.top_k) if S.top_k else far
    start, stop, used = 0, total, 1
    if SPLIT:
        span = tl.maximum(
            (total + splits * KEYS - 1) // (splits * KEYS) * KEYS, flash.MIN_SPLIT_KEYS
        )
        start, used = split * span, (total + span - 1) // span
        stop = tl.minimum(total, start + span)

    head = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)
    live, head = head < S.heads, tl.minimum(head, S.heads - 1)
    out_row, dim = token.to(tl.int64) * S.heads + head, tl.arange(0, S.padded_dim)[None, :]
    queries = tl.load(q + out_row[:, None] * S.dim + dim, dim < S.dim, 0.0)
    state = (
        tl.full((ROWS, S.padded_dim), 0, tl.float32),
        tl.full((ROWS,), -1e30, tl.float32),
        tl.full((ROWS,), 0, tl.float32),
    )
    PAGE: tl.constexpr = S.page
    pages, oldest = page_table + row * table_width, length - near
    first, last = oldest + start, oldest + tl.minimum(stop, near)
    state = _attend_range(
        state, queries, window, pages, None, first, last, score_scale, PAGE, KEYS, S
    )
    if entries is not None:
        EACH: tl.constexpr = S.entry_page
        pages, first, last = (
            entry_table + row * entry_table_width,
            tl.maximum(start - near, 0),
            stop - near,
        )
        listed = selected + token.to(tl.int64) * S.top_k if S.top_k else None
        state = _attend_range(
            state, queries, entries, pages, listed, first, last, score_scale, EACH, KEYS, S
        )

    # The rotation is linear, so each split can undo it in its own part.
    DIM: tl.constexpr = S.dim
    ROTARY: tl.constexpr = S.rotary
    acc = rotate_last(state[0], table + position.to(tl.int64) * ROTARY, -1.0, DIM, ROTARY)
    state, buffers = (
        (acc, state[1], state[2]),
        (out, partial, log_sums, counters + tl.program_id(0)),
    )
    flash.finish(state, buffers, (out_row, head, live), sinks, value_scale, merges, used, S, SPLIT)


class CompressedAttention(AttentionBackend):
    """The backend of `compressed_attention`. Both caches have the default layout."""

    spec: CompressedSpec
    captures_prepare = True

    def __init__(self, spec: CompressedSpec) -> None:
        super().__init__(spec)
        entries = (spec.entries.ratio, spec.entries.page_size) if spec.entries else (0, 0)
        self._shape = _Shape(
            *(spec.heads, spec.head_dim, ceil_pow2(spec.head_dim, 16), spec.rotary_dim),
            *(spec.cache.window or 0, spec.cache.page_size, *entries, spec.top_k),
            format_of(spec.cache.dtype),
        )
        itemsize = max(getattr(torch, name).itemsize for name in (spec.dtype, spec.cache.dtype))
        self._shrink = max(1, self._shape.padded_dim * itemsize // 1024)
        self._name = f"{spec.heads}x{spec.head_dim} {spec.dtype} {spec.cache.dtype} compressed"

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, kv, sinks, table, entry_pages, new_entries, selected = inputs
        spec, shape, (tokens, heads, dim) = self.spec, self._shape, q.shape
        own = spec.entry_batch(batch) if spec.entries else batch
        pages, scale = (cache.tensors["kv"], entry_pages), float(cache.scales["kv"])
        self._write(pages, (kv, new_entries), (batch.slots, own.slots), scale)

        decoding = tokens <= max(8 * len(batch.rows), 32)
        kind = ("latent", 0) if decoding or heads <= 16 else ("attention512", 1)
        tile = device.current.tiles.get(*kind, self._name, self._shrink)
        rows = min(tile.rows, ceil_pow2(heads, 16))
        blocks, keys = cdiv(heads, rows), shape.window
        if spec.entries:
            keys += spec.top_k or own.page_table.shape[1] * shape.entry_page
        splits = split_count(tokens * blocks, keys) if decoding else 1
        merges = splits * min(heads, rows) * dim <= MERGED_VALUES

        out, parts = q.new_empty(q.shape), tokens * heads * splits if splits > 1 else 1
        partial = q.new_empty(parts, dim, dtype=torch.float32)
        log_sums = q.new_empty(parts, dtype=torch.float32)
        amd = {"matrix_instr_nonkdim": 16} if device.current.gpu.amd else {}
        launch(
            attend_compressed,
            (tokens * blocks, 1, splits),
            *(out, partial, log_sums, device.current.counters, q.contiguous()),
            *(None if each is None else view_fp8(each, spec.cache.dtype) for each in pages),
            *(sinks, table, batch.rows if selected is None else selected.contiguous()),
            *(batch.positions, batch.query_starts, batch.context_lens, batch.rows),
            *(batch.page_table, own.page_table, len(batch.rows)),
            *(batch.page_table.stride(0), own.page_table.stride(0), int(merges)),
            *(spec.scale * scale * math.log2(math.e), scale),
            S=shape,
            SPLIT=decoding,
            ROWS=rows,
            KEYS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **amd | register_limit(tile.warps),
        )
        if splits > 1 and not merges:
            merge_splits(out, partial, log_sums, splits)
        return out

    def _write(
        self,
        pages: tuple[Any, Any],
        new: tuple[Any, Any],
        slots: tuple[Tensor, Tensor],
        scale: float,
    ) -> None:
        """Store the step's vectors in the window, and any new entries in the compressed cache."""
        tokens, dim, arguments = len(slots[0]), self.spec.head_dim, list[Any]()
        shape = Transfer(new[0][:, None], pages[0].view(-1, 1, 1, dim)).shape()
        for to, x, own in zip(pages, new, slots, strict=True):
            if to is None:
                arguments += [None, None, own]
            else:
                arguments += [to.view(torch.uint8) if shape.format else to, x.contiguous(), own]
        grid = (cdiv(tokens, shape.rows), 2 if self.spec.entries else 1)
        launch(cache_vectors, grid, *arguments, tokens, scale, SHAPE=shape)
