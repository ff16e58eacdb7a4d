"""The indexer of block-sparse attention.

A program scores a run of blocks for a tile of (token, head) rows, and keeps each row's best in
registers, so scores take no memory however long the context is. `choose` then joins the runs.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from core.attention import AttentionBackend, Batch, BlockIndexSpec, Cache
from core_triton import device
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.numerics import dot, format_of, view_fp8, widen
from core_triton.kernels.ragged import block_count, find_request
from core_triton.kernels.rotary import Transfer, rotate_and_store

_MAX_CANDIDATES = 1024
"""How many candidates `choose` holds for a row, which limits the number of runs."""
_NO_BLOCK = tl.constexpr(1 << 30)


@kernel
def find_candidates(
    best_scores: tl.tensor,
    best_blocks: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    query_starts: tl.pi32_t,
    context_lens: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    requests: tl.int32,
    table_width: tl.int32,
    q_token: tl.int64,
    q_head: tl.int64,
    S: tl.constexpr,
    FORMAT: tl.constexpr,
    SLACK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """The cache's scale is left out, since it cannot change a ranking."""
    HEADS: tl.constexpr = S.heads
    request, first, count, first_row = find_request(
        query_starts, requests, tl.program_id(0), HEADS, ROWS, SLACK
    )
    if first_row >= count * HEADS:
        return
    row = first_row + tl.arange(0, ROWS)[:, None]
    token = tl.minimum(row // HEADS, count - 1)
    cached = tl.load(context_lens + request) - count
    position = cached + token
    length = cached + tl.minimum((first_row + ROWS - 1) // HEADS + 1, count)
    pages = page_table + tl.load(rows + request).to(tl.int64) * table_width
    dim = tl.arange(0, COLUMNS)[None, :]
    q_at = (first + token).to(tl.int64) * q_token + row % HEADS * q_head
    queries = tl.load(q + q_at + dim, dim < S.dim, 0.0)

    split, splits = tl.program_id(1), tl.num_programs(1)
    blocks = (length + S.block - 1) // S.block
    span = (blocks + splits - 1) // splits
    place = tl.arange(0, KEPT)[None, :]
    kept_scores = tl.full((ROWS, KEPT), float("-inf"), tl.float32)
    kept = tl.full((ROWS, KEPT), _NO_BLOCK, tl.int32) + place  # distinct, to tell them apart
    for block in range(split * span, tl.minimum(blocks, (split + 1) * span)):
        score = tl.full((ROWS, 1), -1e38, tl.float32)
        stop = tl.minimum((block + 1) * S.block, length)
        for start in range(block * S.block, stop, KEYS):
            at = tl.minimum(start + tl.arange(0, KEYS), stop - 1)  # the tail repeats a key
            slot = tl.load(pages + at // S.page).to(tl.int64) * S.page + at % S.page
            k = tl.load(keys + slot[:, None] * S.dim + dim, dim < S.dim, 0.0)
            k = tl.trans(widen(k, FORMAT, queries.dtype))
            products = dot(queries, k, tl.full((ROWS, KEYS), 0, tl.float32))
            usable = (at[None, :] <= position) & (tl.abs(products) < 1e38)
            score = tl.maximum(score, tl.max(tl.where(usable, products, -1e38), 1, keep_dims=True))
        age = position // S.block - block
        score = tl.where(age < 0, float("-inf"), tl.where(age < S.local, float("inf"), score))

        # The block replaces the worst that is kept, which of several equals is the latest.
        worst = tl.min(kept_scores, 1, keep_dims=True)
        latest = tl.max(tl.where(kept_scores == worst, kept, -1), 1, keep_dims=True)
        replaced = (score > kept_scores) & (kept == latest)
        kept_scores, kept = tl.where(replaced, score, kept_scores), tl.where(replaced, block, kept)

    to = ((first.to(tl.int64) * HEADS + row) * splits + split) * KEPT + place
    tl.store(best_scores + to, kept_scores, row < count * HEADS)
    tl.store(best_blocks + to, kept, row < count * HEADS)


@kernel
def choose(
    out: tl.tensor,
    best_scores: tl.tensor,
    best_blocks: tl.tensor,
    count: tl.int32,
    TOP: tl.constexpr,
    KEPT: tl.constexpr,
    CANDIDATES: tl.constexpr,
) -> None:
    """List the best TOP of a row's `count` candidates, ascending."""
    row, index, place = tl.program_id(0).to(tl.int64), tl.arange(0, CANDIDATES), tl.arange(0, KEPT)
    scores = tl.load(best_scores + row * count + index, index < count, float("-inf"))
    blocks = tl.load(best_blocks + row * count + index, index < count, _NO_BLOCK)
    chosen = _NO_BLOCK + place
    for turn in range(TOP):
        is_best = (scores == tl.max(scores, 0)) & (scores > float("-inf"))
        block = tl.min(tl.where(is_best, blocks, _NO_BLOCK), 0)
        chosen = tl.where((place == turn) & (block < _NO_BLOCK), block, chosen)
        scores = tl.where(blocks == block, float("-inf"), scores)
    order = tl.sum((chosen[None, :] < chosen[:, None]).to(tl.int32), 1)
    tl.store(out + row * TOP + order, tl.where(chosen < _NO_BLOCK, chosen, -1), order < TOP)


@dataclass(frozen=True)
class _Shape:
    """A layer's sizes, as a compile-time constant."""

    heads: int
    dim: int
    page: int
    block: int
    local: int


class BlockIndexer(AttentionBackend):
    """The backend of `block_indexer`."""

    spec: BlockIndexSpec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"key": (1, self.spec.cache.page_size, self.spec.head_dim)}

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, keys, q = self.spec, cache.tensors["key"], unit_stride(inputs[0])
        written = Transfer(inputs[1][:, None], keys, cache.scales["key"])
        rotate_and_store(None, written, None, batch.slots, batch.positions)

        tokens, requests, page = len(q), len(batch.rows), spec.cache.page_size
        rows = 16 if tokens <= max(8 * requests, 32) else 64
        tiles, kept = block_count(tokens, requests, spec.heads, rows), ceil_pow2(spec.top_blocks, 2)
        # As in attention, the splits depend only on shapes, so a captured step suits any length.
        blocks = cdiv(batch.page_table.shape[1] * page, spec.block_size)
        candidates = max(kept, _MAX_CANDIDATES)
        splits = min(cdiv(2 * device.current.gpu.units, tiles), cdiv(blocks, 4), candidates // kept)
        best_scores = q.new_empty(tokens, spec.heads, splits * kept, dtype=torch.float32)
        best_blocks = torch.empty_like(best_scores, dtype=torch.int32)
        launch(
            find_candidates,
            (tiles, splits),
            *(best_scores, best_blocks, q, view_fp8(keys, spec.cache.dtype)),
            *(batch.query_starts, batch.context_lens, batch.rows, batch.page_table),
            *(requests, batch.page_table.stride(0), q.stride(0), q.stride(1)),
            S=_Shape(spec.heads, spec.head_dim, page, spec.block_size, spec.local_blocks),
            FORMAT=format_of(spec.cache.dtype),
            SLACK=rows - math.gcd(spec.heads, rows),
            ROWS=rows,
            COLUMNS=ceil_pow2(spec.head_dim, 16),
            KEYS=min(ceil_pow2(spec.block_size, 16), 128 // q.itemsize),
            KEPT=kept,
            num_warps=4,
            num_stages=1,
        )
        out = q.new_empty(tokens, spec.heads, spec.top_blocks, dtype=torch.int32)
        launch(
            choose,
            (tokens * spec.heads,),
            *(out, best_scores, best_blocks, splits * kept),
            TOP=spec.top_blocks,
            KEPT=kept,
            CANDIDATES=candidates,
            num_warps=4,
        )
        return out
