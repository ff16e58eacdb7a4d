"""Paged flash attention, for grouped heads and for MLA.

A block's rows are a request's (token, head) pairs that read one KV head, so a decoding token's
heads share a tile and every key is loaded once for them all. MLA is the case of one KV head whose
values are the first part of its keys. When there are few blocks, each one's keys are split among
programs. The last of them to finish joins their results or, if those are many, `merge` does.
"""

import triton
import triton.language as tl

from core_triton.kernels.launch import kernel
from core_triton.kernels.numerics import dot, narrow, tanh, widen
from core_triton.kernels.ragged import find_request
from core_triton.kernels.splits import is_last

MIN_SPLIT_KEYS = tl.constexpr(128)
"""A split with fewer keys would cost more to merge than it saves."""
MAX_SPLITS = tl.constexpr(256)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _merge_rows(
    partial: tl.tensor,
    log_sums: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    used: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Combine the `used` splits that begin at `first` [rows], by their log-sum-exp."""
    dim = tl.arange(0, S.padded_dim)[None, :]
    row_max = tl.full(first.shape, -1e30, tl.float32)
    row_sum = tl.full(first.shape, 0, tl.float32)
    acc = tl.full((first.shape[0], S.padded_dim), 0, tl.float32)
    for split in tl.range(used, loop_unroll_factor=4 if S.padded_dim <= 128 else 1):
        at = first + split
        log_sum = tl.load(log_sums + at, live, float("-inf"), cache_modifier=".cg")
        mask = (log_sum > float("-inf"))[:, None] & (dim < S.dim)
        part = tl.load(partial + at[:, None] * S.dim + dim, mask, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, log_sum)
        share, rescale = tl.exp2(log_sum - new_max), tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + part * share[:, None]
        row_sum, row_max = row_sum * rescale + share, new_max
    return acc / tl.maximum(row_sum, 1e-30)[:, None]


@triton.jit
def accumulate(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """One step of the online softmax, whose state is its sums, row maxima and row sums."""
    acc, row_max, row_sum = state
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(probs, 1)
    return dot(narrow(probs, values.dtype), values, acc * rescale[:, None]), new_max, row_sum


@triton.jit
def finish(
    state: tl.tuple,
    buffers: tl.tuple,
    block_rows: tl.tuple,
    sinks: tl.tensor,
    value_scale: tl.tensor,
    merges: tl.tensor,
    used: tl.tensor,
    S: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Store a program's result, or its part of one if the grid's last axis splits the keys."""
    acc, row_max, row_sum = state
    out, partial, log_sums, counter = buffers
    out_row, head, live = block_rows
    dtype: tl.constexpr = out.dtype.element_ty
    split, splits, dim = tl.program_id(2), tl.num_programs(2), tl.arange(0, S.padded_dim)[None, :]
    within = dim < S.dim
    if sinks is not None:  # a sink is a key with no value, which only the first split counts
        sink = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, float("-inf"))
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.exp2(sink - new_max)
        acc *= rescale[:, None]
        row_max = new_max

    has_keys = row_sum > 0
    row_sum = tl.where(has_keys, row_sum, 1.0)
    acc *= (value_scale / row_sum)[:, None]
    out += out_row[:, None] * S.dim + dim
    if SPLIT and splits > 1:
        part = out_row * splits + split
        tl.store(
            log_sums + part, tl.where(has_keys, row_max + tl.log2(row_sum), float("-inf")), live
        )
        tl.store(partial + part[:, None] * S.dim + dim, acc, (live & has_keys)[:, None] & within)
        if merges:  # noqa: SIM102 - only a merging launch may count
            if is_last(counter, splits):
                merged = _merge_rows(partial, log_sums, out_row * splits, live, used, S)
                tl.store(out, narrow(merged, dtype), live[:, None] & within)
    else:
        tl.store(out, narrow(acc, dtype), live[:, None] & within)


@kernel
def attend(
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    counters: tl.pi32_t,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    selected: tl.pi32_t,
    span_ends: tl.pi32_t,
    has_spans: tl.int32,
    query_starts: tl.pi32_t,
    context_lens: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    requests: tl.int32,
    table_width: tl.int32,
    top_k: tl.int32,
    merges: tl.int32,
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
    request, first, count, first_row = find_request(
        query_starts, requests, block, TOKEN_ROWS, ROWS, SLACK
    )
    if first_row >= count * TOKEN_ROWS:
        return

    row = first_row + tl.arange(0, ROWS)
    live = (row < count * TOKEN_ROWS) & (row % TOKEN_ROWS < S.group)
    token = tl.minimum(row // TOKEN_ROWS, count - 1)
    head = kv_head * S.group + tl.minimum(row % TOKEN_ROWS, S.group - 1)
    out_row = (first + token).to(tl.int64) * (S.group * S.kv_heads) + head
    cached = tl.load(context_lens + request) - count
    position = cached + token
    pages = page_table + tl.load(rows + request).to(tl.int64) * table_width

    start, used = 0, 1
    stop = cached + tl.minimum((first_row + ROWS - 1) // TOKEN_ROWS + 1, count)
    last_seen = position
    if S.two_way:  # steps with and without images run the same compiled kernel
        ends = tl.load(span_ends + first + token, token < has_spans * count, 0)
        last_seen = tl.maximum(position, ends - 1)
        stop = tl.max(last_seen, 0) + 1
    if S.sparse:  # the block has one token, and reads the keys that it selected
        listed = selected + (first + first_row // TOKEN_ROWS).to(tl.int64) * top_k
        if S.block:  # each KV head has a list of blocks, which cover `top_k` positions
            own = (first + first_row // TOKEN_ROWS).to(tl.int64) * S.kv_heads + kv_head
            listed, newest = selected + own * (top_k // S.block), stop - 1
        stop = tl.minimum(stop, top_k)
    elif S.chunked:
        start = (cached + first_row // TOKEN_ROWS) // S.window * S.window
    elif S.window:
        start = tl.maximum(cached + first_row // TOKEN_ROWS + 1 - S.window, 0)
    if SPLIT:
        span = tl.maximum(
            (stop - start + splits * KEYS - 1) // (splits * KEYS) * KEYS, MIN_SPLIT_KEYS
        )
        used = (stop - start + span - 1) // span
        start += split * span
        stop = tl.minimum(stop, start + span)

    dim = tl.arange(0, S.padded_dim)[None, :]
    within = dim < S.dim
    q_at = (first + token).to(tl.int64) * q_token + head * q_head
    queries = tl.load(q + q_at[:, None] + dim, within, 0.0)
    if S.rope:
        rope_dim = tl.arange(0, S.padded_rope)[None, :]
        rope_queries = tl.load(q + q_at[:, None] + S.dim + rope_dim, rope_dim < S.rope, 0.0)

    row_max = tl.full((ROWS,), -1e30, tl.float32)  # finite, for a row that sees none of these keys
    row_sum = tl.full((ROWS,), 0, tl.float32)
    acc = tl.full((ROWS, S.padded_dim), 0, tl.float32)
    for offset in range(start, stop, KEYS):
        index = offset + tl.arange(0, KEYS)
        at = tl.minimum(index, stop - 1)  # the tail reads a real key again, and needs no mask
        if S.block:
            at = tl.load(listed + at // S.block) * S.block + at % S.block
            visible = ((index < stop) & (at >= 0) & (at <= newest))[None, :]
            at = tl.minimum(tl.maximum(at, 0), newest)
        elif S.sparse:
            at = tl.load(listed + at)
            visible = ((index < stop) & (at >= 0))[None, :]
            at = tl.maximum(at, 0)
        else:
            visible = index[None, :] <= tl.minimum(last_seen, stop - 1)[:, None]
            if S.chunked:
                visible &= index[None, :] >= (position // S.window * S.window)[:, None]
            elif S.window:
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

        scores *= score_scale  # which includes log2(e), so that exp2 serves for exp
        if S.soft_cap > 0:
            scores = tanh(scores * (1 / (S.soft_cap * _LOG2_E))) * (S.soft_cap * _LOG2_E)
        scores = tl.where(visible, scores, float("-inf"))
        acc, row_max, row_sum = accumulate((acc, row_max, row_sum), scores, v)

    state, block_rows = (acc, row_max, row_sum), (out_row, head, live)
    buffers = (out, partial, log_sums, counters + block * S.kv_heads + kv_head)
    finish(state, buffers, block_rows, sinks, value_scale, merges, used, S, SPLIT)


@kernel
def merge(
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.int32,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Combine the splits by their log-sum-exp. A split with no keys wrote no partial result."""
    first = tl.program_id(0).to(tl.int64) * splits
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    every = tl.arange(0, MAX_SPLITS)
    sums = tl.load(log_sums + first + every, every < splits, float("-inf"))
    row_max = tl.maximum(tl.max(sums, 0), -1e30)
    row_sum = tl.maximum(tl.sum(tl.exp2(sums - row_max), 0), 1e-30)
    used = tl.max(tl.where(sums > float("-inf"), every + 1, 0), 0)

    acc = tl.full((32, COLUMNS), 0, tl.float32)
    for start in range(0, used, 32):
        split = start + tl.arange(0, 32)[:, None]
        log_sum = tl.load(log_sums + first + split, split < used, float("-inf"))
        mask = (log_sum > float("-inf")) & (dim[None, :] < DIM)
        part = tl.load(partial + (first + split) * DIM + dim[None, :], mask, 0.0)
        acc += part * tl.exp2(log_sum - row_max)
    result = narrow(tl.sum(acc, 0) / row_sum, out.dtype.element_ty)
    tl.store(out + tl.program_id(0).to(tl.int64) * DIM + dim, result, dim < DIM)
