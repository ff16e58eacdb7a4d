"""The logits processors. Each program takes one row of logits.

They all have the same inputs, so one kernel finds a row's, and then calls the processor.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from core.ops import LogitsBatch
from core_triton.kernels.launch import ceil_pow2, kernel, launch, register_limit
from core_triton.kernels.sampling import lowest_kept, mass, uniform

_BANNED = tl.constexpr(float("-inf"))
_DRY_LANES = tl.constexpr(512)  # more than `dry_max_ngram` and `dry_max_occurrences` may be
_TOKENS = tl.constexpr(256)  # how many tokens or sequences are compared at once


@triton.jit
def _real(arguments: tl.tensor) -> tl.tensor:
    return tl.load(arguments).to(tl.float32, bitcast=True)


@triton.jit
def _bias(logits: tl.tensor, arguments: tl.tensor, words: tl.tensor, generated: tl.tensor) -> None:
    count, lane = tl.load(arguments), tl.arange(0, _TOKENS)
    for start in range(0, count, _TOKENS):
        at, live = arguments + 2 + start + lane, start + lane < count
        target = logits + tl.load(at, live, 0)
        amount = tl.load(at + count, live, 0).to(tl.float32, bitcast=True)
        tl.store(target, tl.load(target, live, 0.0) + amount, live)
    tl.debug_barrier()  # a stop token may have a bias too
    if generated < tl.load(arguments + 1):
        for start in range(2 + 2 * count, words, _TOKENS):
            stops = start + lane < words
            tl.store(logits + tl.load(arguments + start + lane, stops, 0), _BANNED, stops)


@triton.jit
def _mask(
    logits: tl.tensor, arguments: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(arguments + token // 32, token < COUNT, -1)
    tl.store(logits + token, _BANNED, (word >> (token % 32)) & 1 == 0)


@triton.jit
def _ban(logits: tl.tensor, arguments: tl.tensor, end: tl.tensor, generated: tl.tensor) -> None:
    """`end` points just after the output."""
    count = tl.load(arguments)
    for start in range(0, count, _TOKENS):
        index = start + tl.arange(0, _TOKENS)
        last = tl.load(arguments + 2 + index, index < count, 1) - 1
        prefix = last - tl.load(arguments + 1 + index, index < count, 0)
        matching = (index < count) & (prefix <= generated)
        for back in range(1, tl.max(tl.where(matching, prefix, 0), 0) + 1):
            token = tl.load(end - back)
            matching &= tl.load(arguments + last - back, back <= prefix, token) == token
        tl.store(logits + tl.load(arguments + last), _BANNED, matching)


@triton.jit
def _dry(
    logits: tl.tensor, arguments: tl.tensor, words: tl.tensor, tokens: tl.tensor, length: tl.tensor
) -> None:
    window, max_ngram = tl.load(arguments), tl.load(arguments + 1)
    first = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    lane, tail_len = tl.arange(0, _DRY_LANES), tl.minimum(length - first, max_ngram + 1)
    tail = tl.load(tokens + length - 1 - lane, lane < tail_len, -1)  # the newest comes first
    broken = lane >= tail_len
    for breaker in range(7 + max_ngram, words):
        broken |= tail == tl.load(arguments + breaker)
    longest = tl.min(tl.where(broken, lane, _DRY_LANES), 0)
    left = tl.where(
        tl.minimum(longest, tail_len - 1) > tl.load(arguments + 2), tl.load(arguments + 3), 0
    )

    # Each occurrence has a lane, for the token that followed it and the length of its match. They
    # are numbered downwards, and a token that has a lane already keeps it.
    followers, lengths = tl.full((_DRY_LANES,), -1, tl.int32), tl.full((_DRY_LANES,), 0, tl.int32)
    newest, end = tl.load(tokens + length - 1), length - 1
    while (left > 0) & (end > first):
        at = end - 1 - lane
        found = tl.max(tl.where(tl.load(tokens + at, at >= first, -1) == newest, at, -1), 0)
        end = tl.where(found < 0, end - _DRY_LANES, found)
        if found >= 0:
            earlier = tl.load(tokens + found - lane, (lane < longest) & (found - lane >= first), -2)
            matched = tl.min(tl.where(earlier == tail, _DRY_LANES, lane), 0)
            follower = tl.load(tokens + found + 1)
            own = lane == tl.max(tl.where(followers == follower, lane, left), 0)
            followers = tl.where(own, follower, followers)
            lengths = tl.where(own, tl.maximum(lengths, matched), lengths)
            left = tl.where((matched > 1) & (matched >= tl.load(arguments + 4)), 0, left - 1)
    logit = tl.load(logits + followers, lengths > 1, 0.0)
    tl.store(logits + followers, logit - _real(arguments + 5 + lengths), lengths > 1)


@triton.jit
def _is_marker_token(arguments: tl.tensor, index: tl.tensor, token: tl.tensor) -> tl.tensor:
    found = token != token
    for at in range(tl.load(arguments + 3 + index), tl.load(arguments + 4 + index)):
        found |= token == tl.load(arguments + at)
    return found


@triton.jit
def _find_marker(
    arguments: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """Find the markers' `count` tokens from `first` on. Returns their end, or `length` + 1."""
    found, start = length + 1, begin + count
    while (start <= length) & (found > length):
        end = start + tl.arange(0, _TOKENS)
        matching = end <= length
        for i in range(count):
            token = tl.load(tokens + end - count + i, matching, -1)
            matching &= _is_marker_token(arguments, first + i, token)
        found = tl.min(tl.where(matching, end, length + 1), 0)
        start += _TOKENS
    return found


@triton.jit
def _limit_thinking(
    logits: tl.tensor,
    arguments: tl.tensor,
    tokens: tl.tensor,
    prompt_len: tl.tensor,
    length: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start_len = tl.load(arguments + 1)
    end_len = tl.load(arguments + 2) - start_len
    begin = _find_marker(arguments, start_len * 0, start_len, tokens, prompt_len, length)
    if length - begin >= tl.load(arguments):  # noqa: SIM102 - Triton's `and` runs both sides
        if _find_marker(arguments, start_len, end_len, tokens, begin, length) > length:
            written = start_len * 0
            for count in range(1, tl.minimum(end_len, length - begin + 1)):
                end = _find_marker(arguments, start_len, count, tokens, length - count, length)
                written = tl.where(end == length, count, written)
            forced = tl.load(arguments + tl.load(arguments + 3 + start_len + written))
            if tl.load(logits + forced) > _BANNED:
                for start in range(0, COUNT, BLOCK):
                    token = start + tl.arange(0, BLOCK)
                    tl.store(logits + token, _BANNED, (token < COUNT) & (token != forced))


@triton.jit
def _xtc(
    logits: tl.tensor,
    arguments: tl.tensor,
    draw: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    temperature, top_k = _real(arguments + 2), _real(arguments + 3)
    top_p, min_p = _real(arguments + 4), _real(arguments + 5)
    filters, excludes = (top_k > 0) | (top_p < 1) | (min_p > 0), draw < _real(arguments + 1)
    if filters | excludes:
        lane, best = tl.arange(0, BLOCK), tl.full((BLOCK,), _BANNED, tl.float32)
        for start in range(0, COUNT, BLOCK):
            best = tl.maximum(best, tl.load(logits + start + lane, start + lane < COUNT, _BANNED))
        max_logit = tl.max(best, 0)
        low = lowest_kept(logits, max_logit, (temperature, top_k, top_p, min_p), COUNT, BLOCK)
        total = mass(logits, (low, max_logit, 1 / temperature), COUNT, BLOCK)
        likely = tl.maximum(low, max_logit + temperature * tl.log(_real(arguments) * total))
        least = tl.full((BLOCK,), float("inf"), tl.float32)
        for start in range(0, COUNT, BLOCK):
            x = tl.load(logits + start + lane, start + lane < COUNT, _BANNED)
            least = tl.where(x >= likely, tl.minimum(least, x), least)
        high, low = tl.where(excludes, tl.min(least, 0), max_logit), tl.where(filters, low, _BANNED)
        for start in range(0, COUNT, BLOCK):
            live = start + lane < COUNT
            x = tl.load(logits + start + lane, live, 0.0)
            tl.store(logits + start + lane, _BANNED, live & ((x > high) | (x < low)))


@kernel
def process_logits(
    logits: tl.tensor,
    indices: tl.pi32_t,
    rows: tl.pi32_t,
    prompt_lens: tl.pi32_t,
    starts: tl.pi32_t,
    ends: tl.pi32_t,
    arguments: tl.pi32_t,
    positions: tl.pi32_t,
    history: tl.pi32_t,
    history_stride: tl.int32,
    seeds: tl.pointer_type,
    OP: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    index, row, start = tl.load(indices + sample), tl.load(rows + sample), tl.load(starts + sample)
    logits += index.to(tl.int64) * COUNT
    arguments += start
    words = tl.load(ends + sample) - start
    tokens = history + row.to(tl.int64) * history_stride
    prompt_len, length = tl.load(prompt_lens + sample), tl.load(positions + index)
    if OP == "bias_logits":
        _bias(logits, arguments, words, length - prompt_len)
    elif OP == "mask_logits":
        _mask(logits, arguments, COUNT, BLOCK)
    elif OP == "ban_sequences":
        _ban(logits, arguments, tokens + length, length - prompt_len)
    elif OP == "penalize_repeats":
        _dry(logits, arguments, words, tokens, length)
    elif OP == "limit_thinking":
        _limit_thinking(logits, arguments, tokens, prompt_len, length, COUNT, BLOCK)
    else:
        draw = uniform(tl.load(seeds + row), length.to(tl.int64) + (1 << 32))
        _xtc(logits, arguments, draw, COUNT, BLOCK)


def _process(op: str, logits: Tensor, batch: LogitsBatch) -> None:
    count, xtc = logits.shape[1], op == "exclude_top_choices"
    block = min(ceil_pow2(count), 2048 if xtc else 4096)  # more would spill XTC's registers
    launch(
        process_logits,
        (len(batch.indices), -(-count // block) if op == "mask_logits" else 1),
        *(logits, batch.indices, batch.rows, batch.prompt_lens, batch.starts, batch.ends),
        *(batch.arguments, batch.positions, batch.history, batch.history.stride(0), batch.seeds),
        OP=op,
        COUNT=count,
        BLOCK=block,
        num_warps=8 if xtc else 4,
        **register_limit(8) if xtc else {},
    )


bias_logits = partial(_process, "bias_logits")
mask_logits = partial(_process, "mask_logits")
ban_sequences = partial(_process, "ban_sequences")
penalize_repeats = partial(_process, "penalize_repeats")
limit_thinking = partial(_process, "limit_thinking")
exclude_top_choices = partial(_process, "exclude_top_choices")
