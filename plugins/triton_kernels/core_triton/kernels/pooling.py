"""The backend of `compress`: an online softmax over each group of tokens, for each channel.

A decode's program takes a whole request. A prompt is cut into spans, and each span's program begins
a little earlier, at the first token of the entries that are then unfinished.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, CompressSpec
from core_triton.kernels.launch import aligned_rows, cdiv, kernel, launch
from core_triton.kernels.numerics import narrow
from core_triton.kernels.ragged import block_count, find_request

_SPAN, _COLUMNS = tl.constexpr(64), tl.constexpr(128)


@triton.jit
def _shift(x: tl.tensor) -> tl.tensor:
    """At a group's end, the next entry's row of the state becomes the own entry's."""
    side = tl.arange(0, x.shape[0])[:, None]
    following = tl.sum(tl.where(side == 0, x, 0.0), 0, keep_dims=True)
    return tl.where(side == 0, 0.0, following)


@kernel
def pool(
    out: tl.tensor,
    states: tl.tensor,
    initial: tl.tensor,
    values: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    initial_slots: tl.pi32_t,
    slots: tl.pi32_t,
    positions: tl.pi32_t,
    query_starts: tl.pi32_t,
    requests: tl.int32,
    values_stride: tl.int64,
    logits_stride: tl.int64,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    SIDES: tl.constexpr,
) -> None:
    """With spans, `initial` is a copy of each request's state, since another span may store to its
    slot. Otherwise it is None."""
    SIZE: tl.constexpr = SIDES * WIDTH
    if initial is None:
        request = tl.program_id(0)
        begin, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
        first, start = begin, begin
        state = states + tl.load(initial_slots + request).to(tl.int64) * (3 * SIZE)
    else:
        request, first, count, offset = find_request(
            query_starts, requests, tl.program_id(0), 1, _SPAN, _SPAN - 1
        )
        if offset >= count:
            return
        begin, end = first + offset, first + tl.minimum(offset + _SPAN, count)
        start = tl.maximum(begin - tl.load(positions + begin) % RATIO - (SIDES - 1) * RATIO, first)
        state = initial + request.to(tl.int64) * (3 * SIZE)

    side = tl.arange(0, SIDES)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    channel, inside = side * WIDTH + column, (side < SIDES) & (column < WIDTH)
    resumes = inside & (column < tl.where(start == first, WIDTH, 0))
    largest = tl.load(state + channel, resumes, 0.0)
    denominator = tl.load(state + SIZE + channel, resumes, 0.0)
    total = tl.load(state + 2 * SIZE + channel, resumes, 0.0)

    for index in range(start, end):
        token = tl.cast(index, tl.int64)
        place, slot = tl.load(positions + token) % RATIO, tl.load(slots + token)
        value = tl.load(values + token * values_stride + channel, inside, 0.0).to(tl.float32)
        logit = tl.load(logits + token * logits_stride + channel, inside, 0.0).to(tl.float32)
        logit += tl.load(bias + place * SIZE + channel, inside, 0.0)
        before = tl.where(denominator > 0, largest, logit)
        largest = tl.maximum(before, logit)
        kept, weight = tl.exp(before - largest), tl.exp(logit - largest)
        denominator, total = denominator * kept + weight, total * kept + value * weight

        entry = tl.full((SIDES, _COLUMNS), 0, tl.float32)
        if place == RATIO - 1:
            entry = total / denominator
            largest, denominator, total = _shift(largest), _shift(denominator), _shift(total)
        if token >= begin:
            to = out + token * WIDTH + channel - (SIDES - 1) * WIDTH
            tl.store(to, narrow(entry, out.dtype.element_ty), inside & (side == SIDES - 1))
            if slot > 0:
                stored = states + slot.to(tl.int64) * (3 * SIZE) + channel
                tl.store(stored, largest, inside)
                tl.store(stored + SIZE, denominator, inside)
                tl.store(stored + 2 * SIZE, total, inside)


class Compressor(AttentionBackend):
    """The backend of `compress`. A state is [3, sides, width], as the reference's is."""

    spec: CompressSpec
    captures_prepare = True

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        values, logits = map(aligned_rows, inputs[:2])
        spec, states, requests = self.spec, cache.tensors["state"], len(batch.rows)
        out, blocks, initial = values.new_empty(len(values), spec.width), requests, None
        if len(values) > 8 * requests or any(each.tokens > 64 for each in batch.prefills or ()):
            assert batch.initial_slots is not None
            blocks = block_count(len(values), requests, 1, _SPAN.value)
            initial = states.index_select(0, batch.initial_slots)
        launch(
            pool,
            (blocks, cdiv(spec.width, _COLUMNS.value)),
            *(out, states, initial, values, logits, inputs[2], batch.initial_slots, batch.slots),
            *(batch.positions, batch.query_starts, requests, values.stride(0), logits.stride(0)),
            WIDTH=spec.width,
            RATIO=spec.ratio,
            SIDES=1 + spec.overlap,
            num_warps=1,
        )
        return out
