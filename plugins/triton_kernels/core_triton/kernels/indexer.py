"""The indexer of sparse attention: score every cached key, and list the best."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, IndexSpec
from core_triton import device
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.numerics import dot, format_of, view_fp8, widen
from core_triton.kernels.ragged import find_request
from core_triton.kernels.rotary import Transfer, rotate_and_store
from core_triton.kernels.search import cutoff

_MAX_SCORES = 1 << 26


@kernel
def score(
    scores: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    query_starts: tl.pi32_t,
    positions: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    requests: tl.int32,
    table_width: tl.int32,
    first: tl.int32,
    top_k: tl.int32,
    pitch: tl.int64,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Score one token's keys. The cache's scale is left out, since it cannot change a ranking."""
    token = first + tl.program_id(0)
    length = (tl.load(positions + token) + 1) // RATIO
    if length <= top_k:
        return
    request, _, _, _ = find_request(query_starts, requests, token, 1, 1, 0)
    pages = page_table + tl.load(rows + request).to(tl.int64) * table_width
    head, dim = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row = token.to(tl.int64) * HEADS + head
    queries = tl.load(q + row * DIM + dim, (head < HEADS) & (dim < DIM), 0.0)
    head_weights = tl.load(weights + row, head < HEADS, 0.0).to(tl.float32)

    scores += tl.program_id(0).to(tl.int64) * pitch
    for start in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
        index = start + tl.arange(0, KEYS)
        at = tl.minimum(index, length - 1)
        slot = tl.load(pages + at // PAGE).to(tl.int64) * PAGE + at % PAGE
        k = tl.load(keys + slot[:, None] * DIM + dim, dim < DIM, 0.0)
        k = tl.trans(widen(k, FORMAT, queries.dtype))
        products = dot(queries, k, tl.full((ROWS, KEYS), 0, tl.float32))
        total = tl.sum(tl.maximum(products, 0.0) * head_weights, 0)
        finite = tl.where(tl.abs(total) < 1e38, total, -1e38)
        tl.store(scores + index, finite, index < length)


@kernel
def select(
    out: tl.pi32_t,
    scores: tl.tensor,
    positions: tl.pi32_t,
    first: tl.int32,
    top_k: tl.int32,
    pitch: tl.int64,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, lane = first + tl.program_id(0), tl.arange(0, BLOCK)
    length = (tl.load(positions + token) + 1) // RATIO
    out += token.to(tl.int64) * top_k
    if length <= top_k:
        for start in range(0, top_k, BLOCK):
            index = start + lane
            tl.store(out + index, tl.where(index < length, index, -1), index < top_k)
        return

    scores += tl.program_id(0).to(tl.int64) * pitch
    low, high = float("inf"), float("-inf")
    for start in range(0, length, BLOCK):
        x = tl.load(scores + tl.minimum(start + lane, length - 1))
        low, high = tl.minimum(low, tl.min(x, 0)), tl.maximum(high, tl.max(x, 0))
    bound = cutoff(scores, length, low, high, top_k.to(tl.float32), 0.0, BLOCK)

    ties = top_k  # how many that equal the bound are still wanted
    for start in range(0, length, BLOCK):
        x = tl.load(scores + start + lane, start + lane < length, float("-inf"))
        ties -= tl.sum((x > bound).to(tl.int32), 0)
    written = 0
    for start in range(0, length, BLOCK):
        x = tl.load(scores + start + lane, start + lane < length, float("-inf"))
        equal = (x == bound).to(tl.int32)
        taken = ((x > bound) | ((equal > 0) & (tl.cumsum(equal, 0) <= ties))).to(tl.int32)
        tl.store(out + written + tl.cumsum(taken, 0) - 1, start + lane, taken > 0)
        ties -= tl.sum(equal, 0)
        written += tl.sum(taken, 0)


class Indexer(AttentionBackend):
    """The backend of `indexer`. It scores tokens in chunks, to bound the memory for scores."""

    spec: IndexSpec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"key": (1, self.spec.cache.page_size, self.spec.head_dim)}

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, new_keys, weights, top_k = inputs
        spec, keys, tokens = self.spec, cache.tensors["key"], len(q)
        written = Transfer(new_keys[:, None], keys, cache.scales["key"])
        rotate_and_store(None, written, None, batch.slots, batch.positions)

        pitch = cdiv(batch.page_table.shape[1] * spec.cache.page_size, 16) * 16
        chunk = max(1, _MAX_SCORES // pitch)
        scores = q.new_empty(min(chunk, tokens), pitch, dtype=torch.float32)
        out = q.new_empty(tokens, top_k, dtype=torch.int32)
        name = f"{spec.heads}x{spec.head_dim} {spec.dtype} {spec.cache.dtype}"
        tile = device.current.tiles.get("index", 0, name, q.itemsize // 2)
        q, weights = q.contiguous(), weights.contiguous()
        for first in range(0, tokens, chunk):
            count = min(chunk, tokens - first)
            splits = min(cdiv(2 * device.current.gpu.units, count), cdiv(pitch, tile.columns))
            launch(
                score,
                (count, splits),
                *(scores, q, weights, view_fp8(keys, spec.cache.dtype)),
                *(batch.query_starts, batch.positions, batch.rows, batch.page_table),
                *(len(batch.rows), batch.page_table.stride(0), first, top_k, pitch),
                RATIO=spec.cache.ratio,
                HEADS=spec.heads,
                DIM=spec.head_dim,
                PAGE=spec.cache.page_size,
                FORMAT=format_of(spec.cache.dtype),
                ROWS=ceil_pow2(spec.heads, 16),
                COLUMNS=ceil_pow2(spec.head_dim, 16),
                KEYS=tile.columns,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            arguments = (out, scores, batch.positions, first, top_k, pitch)
            launch(select, (count,), *arguments, RATIO=spec.cache.ratio, BLOCK=4096, num_warps=8)
        return out
