"""Paged flash attention, for grouped heads and for MLA.

A block's rows are a request's (token, head) pairs that read one KV head, so a decoding token's
heads share a tile and every key is loaded once for them all. MLA is the case of one KV head whose
values are the first part of its keys. When there are few blocks, each one's keys are split among
programs, and `merge` joins their results.
"""

import triton.language as tl

from core_triton.kernels.launch import kernel
from core_triton.kernels.numerics import dot, narrow, widen
from core_triton.kernels.ragged import find_request

LEAST_SPAN = tl.constexpr(128)
"""Keys for one split. Fewer would cost more to merge than they save."""
MOST_SPLITS = tl.constexpr(256)


@kernel
def attend(
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    q: tl.tensor,
    q_rope: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    selected: tl.pi32_t,
    query_starts: tl.pi32_t,
    context_lens: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    requests: tl.int32,
    table_width: tl.int32,
    top_k: tl.int32,
    q_token: tl.int64,
    q_head: tl.int64,
    score_scale: tl.float32,
    value_scale: tl.float32,
    S: tl.constexpr,
    SPLIT: tl.constexpr,
    TOKEN_ROWS: tl.constexpr,
    SLACK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    FORMAT: tl.constexpr = S.format
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's longest rows start first
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    request, first, count, top = find_request(
        query_starts, requests, block, TOKEN_ROWS, ROWS, SLACK
    )
    if top >= count * TOKEN_ROWS:
        return

    row = top + tl.arange(0, ROWS)
    live = (row < count * TOKEN_ROWS) & (row % TOKEN_ROWS < S.group)
    token = tl.minimum(row // TOKEN_ROWS, count - 1)
    head = kv_head * S.group + tl.minimum(row % TOKEN_ROWS, S.group - 1)
    place = (first + token).to(tl.int64) * (S.group * S.kv_heads) + head
    cached = tl.load(context_lens + request) - count
    position = cached + token
    pages = page_table + tl.load(rows + request).to(tl.int64) * table_width

    start = 0
    stop = cached + tl.minimum((top + ROWS - 1) // TOKEN_ROWS + 1, count)
    if S.sparse:  # the block has one token, and walks its list
        listed = selected + (first + top // TOKEN_ROWS).to(tl.int64) * top_k
        stop = tl.minimum(stop, top_k)
    elif S.window:
        start = tl.maximum(cached + top // TOKEN_ROWS + 1 - S.window, 0)
    if SPLIT:
        span = tl.maximum((stop - start + splits * KEYS - 1) // (splits * KEYS) * KEYS, LEAST_SPAN)
        start += split * span
        stop = tl.minimum(stop, start + span)

    dim = tl.arange(0, S.padded_dim)[None, :]
    within = dim < S.dim
    q_at = (first + token).to(tl.int64) * q_token + head * q_head
    queries = tl.load(q + q_at[:, None] + dim, within, 0.0)
    if S.rope:
        rope_dim = tl.arange(0, S.padded_rope)[None, :]
        rope_queries = tl.load(q_rope + place[:, None] * S.rope + rope_dim, rope_dim < S.rope, 0.0)

    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, for a row that sees none of these keys
    total = tl.full((ROWS,), 0, tl.float32)
    mixed = tl.full((ROWS, S.padded_dim), 0, tl.float32)
    for offset in range(start, stop, KEYS):
        index = offset + tl.arange(0, KEYS)
        at = tl.minimum(index, stop - 1)  # the tail reads a real key again, and needs no mask
        if S.sparse:
            at = tl.load(listed + at)
            visible = ((index < stop) & (at >= 0))[None, :]
            at = tl.maximum(at, 0)
        else:
            visible = index[None, :] <= tl.minimum(position, stop - 1)[:, None]
            if S.window:
                visible &= index[None, :] > position[:, None] - S.window
        page = tl.load(pages + at // S.page).to(tl.int64)
        slot = (((page * S.kv_heads + kv_head) * S.page + at % S.page) * (S.dim + S.rope))[:, None]

        k = widen(tl.load(keys + slot + dim, within, 0.0), FORMAT, dtype)
        scores = dot(queries, tl.trans(k), tl.full((ROWS, KEYS), 0, tl.float32))
        if S.rope:
            k_rope = tl.load(keys + slot + S.dim + rope_dim, rope_dim < S.rope, 0.0)
            scores = dot(rope_queries, tl.trans(widen(k_rope, FORMAT, dtype)), scores)
            v = k
        else:
            v = widen(tl.load(values + slot + dim, within, 0.0), FORMAT, dtype)

        scores = tl.where(visible, scores * score_scale, float("-inf"))  # in powers of two
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = dot(narrow(weights, dtype), v, mixed * fade[:, None])
        peak = new_peak

    seen = total > 0
    total = tl.where(seen, total, 1.0)
    mixed *= (value_scale / total)[:, None]
    if SPLIT and splits > 1:
        piece = place * splits + split
        tl.store(log_sums + piece, tl.where(seen, peak + tl.log2(total), float("-inf")), live)
        tl.store(partial + piece[:, None] * S.dim + dim, mixed, (live & seen)[:, None] & within)
    else:
        tl.store(out + place[:, None] * S.dim + dim, narrow(mixed, dtype), live[:, None] & within)


@kernel
def merge(
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.int32,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Weighs each split's result by its share of the softmax. One that saw no key wrote none."""
    first = tl.program_id(0).to(tl.int64) * splits
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    every = tl.arange(0, MOST_SPLITS)
    sums = tl.load(log_sums + first + every, every < splits, float("-inf"))
    peak = tl.maximum(tl.max(sums, 0), -1e30)
    total = tl.maximum(tl.sum(tl.exp2(sums - peak), 0), 1e-30)
    used = tl.max(tl.where(sums > float("-inf"), every + 1, 0), 0)

    mixed = tl.full((32, COLUMNS), 0, tl.float32)
    for start in range(0, used, 32):
        split = start + tl.arange(0, 32)[:, None]
        own = tl.load(log_sums + first + split, split < used, float("-inf"))
        mask = (own > float("-inf")) & (dim[None, :] < DIM)
        piece = tl.load(partial + (first + split) * DIM + dim[None, :], mask, 0.0)
        mixed += piece * tl.exp2(own - peak)
    result = narrow(tl.sum(mixed, 0) / total, out.dtype.element_ty)
    tl.store(out + tl.program_id(0).to(tl.int64) * DIM + dim, result, dim < DIM)
