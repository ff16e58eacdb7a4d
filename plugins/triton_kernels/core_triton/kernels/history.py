"""Penalties and n-gram lookup. Each program reads one request's tokens, up to its own length."""

import torch
import triton.language as tl
from torch import Tensor

from core.ops import LookupSpec
from core_triton.kernels.launch import ceil_pow2, kernel, launch


@kernel
def apply_penalties(
    logits: tl.tensor,
    counts: tl.pi32_t,
    history: tl.pi32_t,
    history_stride: tl.int32,
    rows: tl.pi32_t,
    prompt_lens: tl.pi32_t,
    positions: tl.pi32_t,
    repetitions: tl.pointer_type,
    frequencies: tl.pointer_type,
    presences: tl.pointer_type,
    stride: tl.int32,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`counts` is scratch, of which only the entries of the history's tokens are touched. Each
    becomes 1 + the token's count in the output, and the one lane that takes it out applies it."""
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    repetition = tl.load(repetitions + index)
    frequency, presence = tl.load(frequencies + index), tl.load(presences + index)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        tokens = history + tl.load(rows + index).to(tl.int64) * history_stride
        prompt_len, length = tl.load(prompt_lens + index), tl.load(positions + index)
        own_logits, own_counts = logits + index * stride, counts + index * COUNT
        ones = tl.full((BLOCK,), 1, tl.int32)
        for start in range(0, length, BLOCK):
            live = start + lane < length
            tl.atomic_xchg(own_counts + tl.load(tokens + start + lane, live, 0), ones, live)
        tl.debug_barrier()
        for start in range(prompt_len, length, BLOCK):
            live = start + lane < length
            tl.atomic_add(own_counts + tl.load(tokens + start + lane, live, 0), ones, live)
        tl.debug_barrier()
        for start in range(0, length, BLOCK):
            live = start + lane < length
            token = tl.load(tokens + start + lane, live, 0)
            count = tl.atomic_xchg(own_counts + token, ones * 0, live) - 1
            live &= count >= 0
            x = tl.load(own_logits + token, live, 0.0)
            x = tl.where(x > 0, x / repetition, x * repetition)
            x -= frequency * count + tl.where(count > 0, presence, 0.0)
            tl.store(own_logits + token, x, live)


def penalize(logits: Tensor, history: Tensor, *per_row: Tensor) -> None:
    launch(
        apply_penalties,
        (len(logits),),
        *(logits, logits.new_empty(logits.shape, dtype=torch.int32), history, history.stride(0)),
        *(each.contiguous() for each in per_row),
        logits.stride(0),
        COUNT=logits.shape[1],
        BLOCK=1024,
    )


@kernel
def look_up_ngram(
    drafts: tl.pi32_t,
    counts: tl.pi32_t,
    history: tl.pi32_t,
    history_stride: tl.int32,
    rows: tl.pi32_t,
    newest: tl.pi32_t,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    DRAFTS: tl.constexpr,
    PADDED_DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    tokens = history + tl.load(rows + index).to(tl.int64) * history_stride
    last = tl.load(newest + index)
    best = tl.full((BLOCK,), 0, tl.int64)  # a match's length in the high half, its end in the low
    for start in range(0, last, BLOCK):
        end = start + tl.arange(0, BLOCK)
        matching, length = end < last, tl.full((BLOCK,), 0, tl.int64)
        for back in range(tl.minimum(last, LONGEST)):
            token = tl.load(tokens + end - back, matching & (end >= back), -1)
            matching &= token == tl.load(tokens + last - back)
            length += matching.to(tl.int64)
        best = tl.maximum(best, (length << 32) + end)
    winner = tl.max(best, 0)
    found, after = (winner >> 32) >= SHORTEST, winner.to(tl.int32) + 1
    step = tl.arange(0, PADDED_DRAFTS)
    count = tl.where(found, DRAFTS, 0)
    following = tl.load(tokens + after + step % tl.maximum(last + 1 - after, 1), step < count, 0)
    tl.store(drafts + index * DRAFTS + step, following, step < DRAFTS)
    tl.store(counts + index, count)


def lookup(
    history: Tensor, rows: Tensor, newest: Tensor, spec: LookupSpec
) -> tuple[Tensor, Tensor]:
    drafts, counts = history.new_empty(len(rows), spec.drafts), history.new_empty(len(rows))
    launch(
        look_up_ngram,
        (len(rows),),
        *(drafts, counts, history, history.stride(0), rows.contiguous(), newest.contiguous()),
        SHORTEST=spec.shortest,
        LONGEST=spec.longest,
        DRAFTS=spec.drafts,
        PADDED_DRAFTS=ceil_pow2(spec.drafts, 2),
        BLOCK=1024,
    )
    return drafts, counts
