"""The kernels of the gated delta rule and of Mamba-2's scan, which are one recurrence.

For each head, a token decays the state S [key_dim, value_dim], adds k u' to it, and outputs S'q.
In the delta rule, u = beta (v - S'k). In Mamba-2, k and q are B and C, beta is the step size, and
u = beta v.

`scan_tokens` takes short requests, which are decodes and drafts, a token at a time. Longer ones go
through the matrix units in chunks: `prepare_chunks` computes what does not depend on the state, for
all chunks in parallel, and `scan_chunks` carries the state from each chunk to the next.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from core_triton.kernels.launch import kernel
from core_triton.kernels.numerics import dot, narrow, sigmoid, softplus
from core_triton.kernels.ragged import find_request

MAX_RECURRENT_TOKENS = tl.constexpr(16)
"""A request with more tokens than this in a step is computed in chunks."""


@dataclass(frozen=True)
class ScanShape:
    """A layer's sizes, as a compile-time constant. Padded sizes are powers of two."""

    delta_rule: bool
    heads: int
    group: int
    """How many value heads share one key head."""
    key_dim: int
    padded_key_dim: int
    value_dim: int
    query_scale: float


@triton.jit
def _gates(
    gates: tl.tuple, token: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of each token's decay, and its beta."""
    a, a_stride, b, b_stride, decay_rate, dt_bias = gates
    step = softplus(tl.load(a + token * a_stride + head).to(tl.float32) + tl.load(dt_bias + head))
    beta = sigmoid(tl.load(b + token * b_stride + head).to(tl.float32)) if S.delta_rule else step
    return step * tl.load(decay_rate + head), beta


@triton.jit
def _inverse_norm(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + 1e-6)


@kernel
def scan_tokens(
    out: tl.tensor,
    states: tl.tensor,
    q: tl.tensor,
    q_stride: tl.int64,
    k: tl.tensor,
    k_stride: tl.int64,
    v: tl.tensor,
    v_stride: tl.int64,
    skip: tl.tensor,
    a: tl.pointer_type,
    a_stride: tl.int32,
    b: tl.pointer_type,
    b_stride: tl.int32,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    query_starts: tl.pi32_t,
    initial_slots: tl.pi32_t,
    slots: tl.pi32_t,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program holds some columns of one head's state in registers, for one request."""
    request, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    if end - first > MAX_RECURRENT_TOKENS:
        return
    SLOT: tl.constexpr = S.heads * S.key_dim * S.value_dim
    row, column = tl.arange(0, S.padded_key_dim), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_row, real_column = row < S.key_dim, column < S.value_dim
    tile = states + (head * S.key_dim + row[:, None]) * S.value_dim + column[None, :]
    mask = real_row[:, None] & real_column[None, :]
    initial = tl.load(initial_slots + request).to(tl.int64)
    state = tl.load(tile + initial * SLOT, mask, 0.0).to(tl.float32)
    tl.debug_barrier()  # a token may overwrite the initial state

    key_at, value_at = head // S.group * S.key_dim + row, head * S.value_dim + column
    gates = (a, a_stride, b, b_stride, decay_rate, dt_bias)
    for index in range(first, end):
        token = tl.cast(index, tl.int64)
        query = tl.load(q + token * q_stride + key_at, real_row, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + key_at, real_row, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + value_at, real_column, 0.0).to(tl.float32)
        log_decay, beta = _gates(gates, token, head, S)
        state *= tl.exp(log_decay)
        update = value
        if S.delta_rule:
            query *= _inverse_norm(query, 0) * S.query_scale
            key *= _inverse_norm(key, 0)
            update -= tl.sum(state * key[:, None], 0)
        state += key[:, None] * (beta * update)[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        at = token * (S.heads * S.value_dim) + value_at
        tl.store(out + at, narrow(result, out.dtype.element_ty), real_column)
        slot = tl.load(slots + token).to(tl.int64)
        if slot != 0:
            tl.store(tile + slot * SLOT, narrow(state, states.dtype.element_ty), mask)


@triton.jit
def _invert_unit_lower(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly lower triangular.

    Each round joins pairs of inverted diagonal blocks: the inverse of [[A, 0], [C, B]] has
    -inv(B) C inv(A) in its corner. A power series would overflow when a chunk's keys are alike.
    """
    SIDE: tl.constexpr = lower.shape[0]
    distance = tl.arange(0, SIDE)[:, None] ^ tl.arange(0, SIDE)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    size = 2
    while size < SIDE:
        corners = tl.where((distance >= size) & (distance < 2 * size), lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@kernel
def prepare_chunks(
    scores: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
    q: tl.tensor,
    q_stride: tl.int64,
    k: tl.tensor,
    k_stride: tl.int64,
    a: tl.pointer_type,
    a_stride: tl.int32,
    b: tl.pointer_type,
    b_stride: tl.int32,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    query_starts: tl.pi32_t,
    requests: tl.int32,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each program takes one chunk of one head. For each token and head, it writes:

    - `scores` [CHUNK]: how much of each token's u in the chunk reaches this token's output.
    - `inverses` [CHUNK], for the delta rule: the row of the matrix that solves for the chunk's u.
    - `factors` [4]: the log decay since the chunk began, beta, and what normalises q and k.
    """
    head = tl.program_id(1)
    _, first, count, offset = find_request(
        query_starts, requests, tl.program_id(0), 1, CHUNK, CHUNK - 1
    )
    if (offset >= count) | (count <= MAX_RECURRENT_TOKENS):
        return
    dtype: tl.constexpr = scores.dtype.element_ty
    lane, dim = tl.arange(0, CHUNK), tl.arange(0, S.padded_key_dim)[None, :]
    live = offset + lane < count
    token = (first + tl.minimum(offset + lane, count - 1)).to(tl.int64)
    key_at = head // S.group * S.key_dim + dim
    queries = tl.load(q + token[:, None] * q_stride + key_at, dim < S.key_dim, 0.0)
    keys = tl.load(k + token[:, None] * k_stride + key_at, dim < S.key_dim, 0.0)
    log_decay, beta = _gates((a, a_stride, b, b_stride, decay_rate, dt_bias), token, head, S)
    log_decay = tl.cumsum(log_decay, 0)
    gaps = log_decay[:, None] - log_decay[None, :]
    decays = tl.exp(tl.where(lane[:, None] >= lane[None, :], gaps, float("-inf")))

    place, zeros = token * S.heads + head, tl.full((CHUNK, CHUNK), 0, tl.float32)
    at = place[:, None] * CHUNK + lane[None, :]
    tl.store(factors + 4 * place, log_decay, live)
    tl.store(factors + 4 * place + 1, beta, live)
    products = dot(queries, tl.trans(keys), zeros) * decays
    if S.delta_rule:
        query_scale, key_scale = _inverse_norm(queries, 1) * S.query_scale, _inverse_norm(keys, 1)
        tl.store(factors + 4 * place + 2, query_scale, live)
        tl.store(factors + 4 * place + 3, key_scale, live)
        products *= query_scale[:, None] * key_scale[None, :]
        overlaps = dot(keys, tl.trans(keys), zeros) * decays
        overlaps *= (beta * key_scale)[:, None] * key_scale[None, :]
        lower = tl.where(lane[:, None] > lane[None, :], overlaps, 0.0)
        tl.store(inverses + at, narrow(_invert_unit_lower(lower, PRECISION), dtype), live[:, None])
    tl.store(scores + at, narrow(products, dtype), live[:, None])


@triton.jit
def _state_after(
    last: tl.tensor, state: tl.tensor, keys: tl.tensor, updates: tl.tensor, log_decay: tl.tensor
) -> tl.tensor:
    """The state after a chunk's token `last`, from the state before the chunk."""
    lane = tl.arange(0, keys.shape[0])
    total = tl.sum(tl.where(lane == last, log_decay, 0.0), 0)
    decays = tl.exp(tl.where(lane <= last, total - log_decay, float("-inf")))
    return dot(tl.trans(keys), narrow(updates * decays[:, None], keys.dtype), state * tl.exp(total))


@kernel
def scan_chunks(
    out: tl.tensor,
    states: tl.tensor,
    q: tl.tensor,
    q_stride: tl.int64,
    k: tl.tensor,
    k_stride: tl.int64,
    v: tl.tensor,
    v_stride: tl.int64,
    skip: tl.tensor,
    scores: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
    query_starts: tl.pi32_t,
    initial_slots: tl.pi32_t,
    slots: tl.pi32_t,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Programs are laid out as in `scan_tokens`. A token that has a slot costs one more multiply,
    wherever it lies in its chunk, so chunks need not end at such tokens."""
    request, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    if end - first <= MAX_RECURRENT_TOKENS:
        return
    dtype: tl.constexpr = out.dtype.element_ty
    SLOT: tl.constexpr = S.heads * S.key_dim * S.value_dim
    row, column = tl.arange(0, S.padded_key_dim), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_dim, real_column = (row < S.key_dim)[None, :], (column < S.value_dim)[None, :]
    tile = (head * S.key_dim + row[:, None]) * S.value_dim + column[None, :]
    mask = (row < S.key_dim)[:, None] & real_column
    initial = tl.load(initial_slots + request).to(tl.int64)
    state = tl.load(states + initial * SLOT + tile, mask, 0.0).to(tl.float32)
    tl.debug_barrier()  # a token may overwrite the initial state

    key_at = head // S.group * S.key_dim + row[None, :]
    value_at = head * S.value_dim + column[None, :]
    lane, zeros = tl.arange(0, CHUNK), tl.full((CHUNK, COLUMNS), 0, tl.float32)
    for start in range(first, end, CHUNK):
        live = start + lane < end
        token = tl.minimum(start + lane, end - 1).to(tl.int64)  # the tail repeats a real token
        place = token * S.heads + head
        square_at = place[:, None] * CHUNK + lane[None, :]
        log_decay = tl.load(factors + 4 * place)
        beta = tl.where(live, tl.load(factors + 4 * place + 1), 0.0)[:, None]
        keys = tl.load(k + token[:, None] * k_stride + key_at, real_dim, 0.0)
        values = tl.load(v + token[:, None] * v_stride + value_at, real_column, 0.0).to(tl.float32)
        operand, carried = narrow(state, dtype), tl.exp(log_decay)
        if S.delta_rule:
            key_scale = tl.load(factors + 4 * place + 3)
            recalled = dot(keys, operand, zeros) * (carried * key_scale)[:, None]
            errors = narrow(beta * (values - recalled), dtype)
            updates = dot(tl.load(inverses + square_at), errors, zeros)
            carried *= tl.load(factors + 4 * place + 2)
        else:
            updates = beta * values

        queries = tl.load(q + token[:, None] * q_stride + key_at, real_dim, 0.0)
        result = dot(queries, operand, zeros) * carried[:, None]
        result = dot(tl.load(scores + square_at), narrow(updates, dtype), result)
        if skip is not None:
            result += tl.load(skip + head) * values
        at = token[:, None] * (S.heads * S.value_dim) + value_at
        tl.store(out + at, narrow(result, dtype), live[:, None] & real_column)

        if S.delta_rule:
            updates *= key_scale[:, None]
        has_slot = tl.load(slots + start + lane, live, 0) != 0
        stored = tl.min(tl.where(has_slot, lane, CHUNK), 0)
        while stored < CHUNK:
            snapshot = _state_after(stored, state, keys, updates, log_decay)
            destination = states + tl.load(slots + start + stored).to(tl.int64) * SLOT + tile
            tl.store(destination, narrow(snapshot, states.dtype.element_ty), mask)
            stored = tl.min(tl.where(has_slot & (lane > stored), lane, CHUNK), 0)
        if start + CHUNK < end:
            state = _state_after(CHUNK - 1, state, keys, updates, log_decay)
