"""Flash attention for MLA's prefill, over keys and values that were expanded for each head.

A key's rope part is shared by the heads, so it stays beside the latent that it was gathered with,
and a score is the sum of two dots.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from core.attention import LatentSpec
from core_triton import device
from core_triton.kernels.launch import ceil_pow2, kernel, launch, register_limit
from core_triton.kernels.numerics import dot, narrow
from core_triton.kernels.pieces import Piece
from core_triton.kernels.ragged import block_count, find_request

_LN_2 = tl.constexpr(0.6931471805599453)


@kernel
def attend_expanded(
    out: tl.tensor,
    log_sums: tl.tensor,
    q: tl.tensor,
    q_rope: tl.tensor,
    keys_values: tl.tensor,
    rope_keys: tl.tensor,
    query_starts: tl.pi32_t,
    key_starts: tl.pi32_t,
    requests: tl.int32,
    tokens: tl.int32,
    causal: tl.int32,
    q_token: tl.int64,
    q_head: tl.int64,
    score_scale: tl.float32,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    ROPE_PITCH: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    block, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # longest first
    request, first, count, offset = find_request(query_starts, requests, block, 1, ROWS, ROWS - 1)
    if offset >= count:
        return
    first_key = tl.load(key_starts + request)
    length = tl.load(key_starts + request + 1) - first_key
    row = offset + tl.arange(0, ROWS)
    token = (first + tl.minimum(row, count - 1)).to(tl.int64)
    before = tl.where(causal != 0, length - count, length)  # keys that every query sees
    last_seen = tl.minimum(before + row, length - 1)
    unmasked = tl.minimum(before + offset, length) // KEYS * KEYS

    key_dim, rope_dim = tl.arange(0, PADDED_KEY)[None, :], tl.arange(0, PADDED_ROPE)[None, :]
    value_dim, out_row = tl.arange(0, PADDED_VALUE)[None, :], (token * HEADS + head)[:, None]
    queries = tl.load(q + (token * q_token + head * q_head)[:, None] + key_dim, key_dim < KEY, 0.0)
    rope_queries = tl.load(q_rope + out_row * ROPE_PITCH + rope_dim, rope_dim < ROPE, 0.0)
    keys_values += (first_key.to(tl.int64) * HEADS + head) * (KEY + VALUE)
    rope_keys += first_key.to(tl.int64) * ROPE_PITCH

    row_max = tl.full((ROWS,), -1e30, tl.float32)
    row_sum = tl.full((ROWS,), 0, tl.float32)
    acc = tl.full((ROWS, PADDED_VALUE), 0, tl.float32)
    for masked in tl.static_range(2):
        stop = tl.minimum(before + offset + ROWS, length) if masked else unmasked
        for start in range(unmasked * masked, stop, KEYS):
            index = start + tl.arange(0, KEYS)
            at = tl.minimum(index, length - 1)[:, None]
            own = keys_values + at.to(tl.int64) * (HEADS * (KEY + VALUE))
            k = tl.load(own + key_dim, key_dim < KEY, 0.0)
            k_rope = tl.load(rope_keys + at * ROPE_PITCH + rope_dim, rope_dim < ROPE, 0.0)
            scores = dot(queries, tl.trans(k), tl.full((ROWS, KEYS), 0, tl.float32))
            scores = dot(rope_queries, tl.trans(k_rope), scores) * score_scale
            if masked:
                scores = tl.where(index[None, :] <= last_seen[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
            v = tl.load(own + KEY + value_dim, value_dim < VALUE, 0.0)
            acc = dot(narrow(probs, dtype), v, acc * rescale[:, None])

    result, mask = narrow(acc / row_sum[:, None], dtype), (row < count)[:, None]
    tl.store(out + out_row * VALUE + value_dim, result, mask & (value_dim < VALUE))
    tl.store(log_sums + head * tokens + token, (row_max + tl.log2(row_sum)) * _LN_2, row < count)


def attend(
    spec: LatentSpec,
    piece: Piece,
    out: Tensor,
    queries: tuple[Tensor, Tensor],
    keys_values: Tensor,
    rope_keys: Tensor,
) -> Tensor:
    """Fill `out` and return its log-sum-exp. Both rope parts are slices that follow a latent."""
    (q, q_rope), (tokens, heads, value_dim) = queries, out.shape
    padded = [ceil_pow2(width, 16) for width in (spec.key_dim, spec.rope_dim, value_dim)]
    shrink = max(1, max(padded) * out.itemsize // 256)
    name = f"{heads}x{spec.key_dim}x{value_dim} {spec.dtype}"
    tile = device.current.tiles.get("expanded", 0, name, shrink)
    log_sums = out.new_empty(heads, tokens, dtype=torch.float32)
    launch(
        attend_expanded,
        (block_count(tokens, len(piece.rows), 1, tile.rows), heads),
        *(out, log_sums, q, q_rope, keys_values, rope_keys, piece.query_starts, piece.key_starts),
        *(len(piece.rows), tokens, int(piece.causal), q.stride(0), q.stride(1)),
        spec.scale * math.log2(math.e),
        HEADS=heads,
        KEY=spec.key_dim,
        ROPE=spec.rope_dim,
        VALUE=value_dim,
        ROPE_PITCH=spec.latent_dim + spec.rope_dim,
        PADDED_KEY=padded[0],
        PADDED_ROPE=padded[1],
        PADDED_VALUE=padded[2],
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **register_limit(tile.warps),
    )
    return log_sums
