"""Flash attention with no cache and no causal mask, within packed sequences; and pooling."""

import math

import torch
import triton.language as tl
from torch import Tensor

from core_triton import device
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, register_limit, unit_stride
from core_triton.kernels.numerics import dot, narrow
from core_triton.kernels.ragged import block_count, find_request

_POOL_TOKENS, _POOL_COLUMNS = 32, 128


@kernel
def attend_both_ways(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.pi32_t,
    sequences: tl.int32,
    q_token: tl.int64,
    k_token: tl.int64,
    v_token: tl.int64,
    score_scale: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    block, head = tl.program_id(0), tl.program_id(1)
    _, first, length, offset = find_request(starts, sequences, block, 1, ROWS, ROWS - 1)
    if offset >= length:
        return
    row, dim = offset + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    token = (first + tl.minimum(row, length - 1)).to(tl.int64)
    queries = tl.load(q + token * q_token + head * DIM + dim, dim < DIM, 0.0)
    column = head // GROUP * DIM + dim

    row_max = tl.full((ROWS,), -1e30, tl.float32)
    row_sum = tl.full((ROWS,), 0, tl.float32)
    acc = tl.full((ROWS, PADDED_DIM), 0, tl.float32)
    for start in range(0, length, KEYS):
        index = start + tl.arange(0, KEYS)
        at = (first + tl.minimum(index, length - 1)).to(tl.int64)[:, None]
        keys = tl.load(k + at * k_token + column, dim < DIM, 0.0)
        scores = dot(queries, tl.trans(keys), tl.full((ROWS, KEYS), 0, tl.float32)) * score_scale
        scores = tl.where(index[None, :] < length, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
        values = tl.load(v + at * v_token + column, dim < DIM, 0.0)
        acc = dot(narrow(probs, dtype), values, acc * rescale[:, None])

    result = narrow(acc / row_sum[:, None], dtype)
    tl.store(out + (token * HEADS + head) * DIM + dim, result, (row < length) & (dim < DIM))


def encoder_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
    (tokens, heads, width), sequences = q.shape, len(starts) - 1
    out, group, padded = q.new_empty(q.shape), heads // k.shape[1], ceil_pow2(width, 16)
    q, k, v = (unit_stride(x.flatten(1)) for x in (q, k, v))
    shrink = max(1, padded * out.itemsize // 256)
    tile = device.current.tiles.get("encoder", 0, f"{heads}x{width} {out.dtype}", shrink)
    launch(
        attend_both_ways,
        (block_count(tokens, sequences, 1, tile.rows), heads),
        *(out, q, k, v, starts, sequences, q.stride(0), k.stride(0), v.stride(0)),
        scale * math.log2(math.e),
        HEADS=heads,
        GROUP=group,
        DIM=width,
        PADDED_DIM=padded,
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **register_limit(tile.warps),
    )
    return out


@kernel
def reduce_tokens(
    out: tl.tensor,
    hidden: tl.tensor,
    state: tl.tensor,
    rows: tl.pi32_t,
    starts: tl.pi32_t,
    lengths: tl.pi32_t,
    stride: tl.int64,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    start, end = tl.load(starts + request), tl.load(starts + request + 1)
    length = tl.load(lengths + request)
    resumes = length > end - start
    kept = state + tl.load(rows + request).to(tl.int64) * WIDTH + column

    if MODE == "lasttoken":
        total = tl.load(hidden + (end - 1) * stride + column, inside).to(tl.float32)
    elif MODE == "cls":
        total = tl.load(hidden + start * stride + column, inside).to(tl.float32)
        total = tl.where(resumes, tl.load(kept, inside), total)
    else:
        neutral: tl.constexpr = float("-inf") if MODE == "max" else 0.0
        total = tl.where(resumes, tl.load(kept, inside), neutral)
        for first in range(start, end, TOKENS):
            token = first + tl.arange(0, TOKENS)[:, None]
            x = tl.load(hidden + token * stride + column[None, :], (token < end) & inside[None, :])
            x = tl.where(token < end, x.to(tl.float32), neutral)
            if MODE == "weightedmean":
                x *= (length - end + token + 1).to(tl.float32)
            total = tl.maximum(total, tl.max(x, 0)) if MODE == "max" else total + tl.sum(x, 0)
    tl.debug_barrier()  # threads that share a column must all have read the state
    tl.store(kept, total, inside)

    count = length.to(tl.float32)
    if MODE == "mean":
        total /= count
    elif MODE == "mean_sqrt_len_tokens":
        total /= tl.sqrt(count)
    elif MODE == "weightedmean":
        total /= count * (count + 1) / 2
    tl.store(out + request * WIDTH + column, total, inside)


def pool_tokens(
    hidden: Tensor, state: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor, mode: str
) -> Tensor:
    hidden, width = unit_stride(hidden), state.shape[1]
    out = hidden.new_empty(len(rows), width, dtype=torch.float32)
    launch(
        reduce_tokens,
        (len(rows), cdiv(width, _POOL_COLUMNS)),
        *(out, hidden, state, rows, starts, lengths, hidden.stride(0)),
        WIDTH=width,
        MODE=mode,
        TOKENS=_POOL_TOKENS,
        COLUMNS=_POOL_COLUMNS,
    )
    return out
