"""Sampling and logprobs. Each program takes a row of logits, and rereads it for each filter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_triton.kernels.launch import ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.search import cutoff


@triton.jit
def uniform(key: tl.tensor, position: tl.tensor) -> tl.tensor:
    """As `core.ops.sampling.uniform`."""
    z = key.to(tl.uint64, bitcast=True) + position.to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _weights(
    logits: tl.tensor,
    start: tl.tensor,
    distribution: tl.tuple,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    low, max_logit, inverse_temperature = distribution
    index = start + tl.arange(0, BLOCK)
    x = tl.load(logits + index, index < COUNT, float("-inf"))
    return tl.where(x >= low, tl.exp((x - max_logit) * inverse_temperature), 0.0)


@triton.jit
def mass(
    logits: tl.tensor, distribution: tl.tuple, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    sums = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, COUNT, BLOCK):
        sums += _weights(logits, start, distribution, COUNT, BLOCK)
    return tl.sum(sums, 0)


@triton.jit
def lowest_kept(
    logits: tl.tensor,
    max_logit: tl.tensor,
    controls: tl.tuple,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The lowest logit that the filters keep."""
    temperature, top_k, top_p, min_p = controls
    inverse_temperature = 1 / temperature
    low = max_logit + temperature * tl.log(tl.maximum(min_p, 1e-30))
    if top_k > 0:
        low = cutoff(logits, COUNT, low, max_logit, top_k, 0.0, BLOCK)
    if top_p < 1:
        goal = top_p * mass(logits, (low, max_logit, inverse_temperature), COUNT, BLOCK)
        low = cutoff(logits, COUNT, low, max_logit, goal, inverse_temperature, BLOCK)
    return low


@kernel
def sample_tokens(
    out: tl.pi32_t,
    logits: tl.tensor,
    controls: tl.tensor,
    keys: tl.tensor,
    positions: tl.pi32_t,
    stride: tl.int64,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * stride
    best, best_at = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, COUNT, BLOCK):
        x = tl.load(logits + start + lane, start + lane < COUNT, float("-inf"))
        best_at = tl.where(x > best, start + lane, best_at)
        best = tl.where(x > best, x, best)
    max_logit = tl.max(best, 0)
    token = tl.min(tl.where(best == max_logit, best_at, COUNT - 1), 0)

    temperature, top_k = tl.load(controls + 4 * row), tl.load(controls + 4 * row + 1)
    top_p, min_p = tl.load(controls + 4 * row + 2), tl.load(controls + 4 * row + 3)
    if temperature > 0:
        low = lowest_kept(logits, max_logit, (temperature, top_k, top_p, min_p), COUNT, BLOCK)
        distribution = (low, max_logit, 1 / temperature)
        share = uniform(tl.load(keys + row), tl.load(positions + row))
        left = share * mass(logits, distribution, COUNT, BLOCK).to(tl.float64)
        first = 0
        while (first < COUNT) & (left >= 0):  # if rounding leaves mass over, keep the argmax
            weights = _weights(logits, first, distribution, COUNT, BLOCK)
            block_mass = tl.sum(weights, 0).to(tl.float64)
            if left < block_mass:
                passed = (tl.cumsum(weights, 0) > left.to(tl.float32)) & (weights > 0)
                last = tl.max(tl.where(weights > 0, lane, 0), 0)
                token = first + tl.min(tl.where(passed, lane, last), 0)
            left -= block_mass
            first += BLOCK
    tl.store(out + row, token)


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keys: Tensor,
    positions: Tensor,
) -> Tensor:
    logits, (rows, count) = unit_stride(logits), logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    controls = torch.stack([temperature, top_k, top_p, min_p], dim=1)
    arguments = (out, logits, controls, keys.contiguous(), positions.contiguous(), logits.stride(0))
    launch(
        sample_tokens,
        (rows,),
        *arguments,
        COUNT=count,
        BLOCK=min(ceil_pow2(count), 4096),
        num_warps=8,
    )
    return out


@kernel
def score_tokens(
    chosen: tl.tensor,
    ranks: tl.pi32_t,
    top_values: tl.pointer_type,
    top: tl.int32,
    logits: tl.tensor,
    tokens: tl.pi32_t,
    stride: tl.int64,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One pass finds the normaliser and the rank. `top_values` are turned into logprobs."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * stride
    own = tl.load(logits + tl.load(tokens + row))
    peaks, sums = tl.full((BLOCK,), -3e38, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    above = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, COUNT, BLOCK):
        x = tl.load(logits + start + lane, start + lane < COUNT, float("-inf"))
        higher = tl.maximum(peaks, x)
        peaks, sums = higher, sums * tl.exp(peaks - higher) + tl.exp(x - higher)
        above += (x > own).to(tl.int32)
    peak = tl.max(peaks, 0)
    log_total = tl.log(tl.sum(sums * tl.exp(peaks - peak), 0))
    tl.store(chosen + row, own - peak - log_total)
    tl.store(ranks + row, tl.sum(above, 0) + 1)
    for start in range(0, top, BLOCK):
        values, live = top_values + row * top + start + lane, start + lane < top
        tl.store(values, tl.load(values, live, 0.0) - peak - log_total, live)


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """torch selects the likeliest tokens, since a request may ask for the whole vocabulary."""
    logits, (rows, count) = unit_stride(logits), logits.shape
    chosen, ranks = logits.new_empty(rows), logits.new_empty(rows, dtype=torch.int32)
    top_values, top_ids = logits.topk(top)
    launch(
        score_tokens,
        (rows,),
        *(chosen, ranks, top_values, top, logits, tokens.contiguous(), logits.stride(0)),
        COUNT=count,
        BLOCK=min(ceil_pow2(count), 4096),
        num_warps=8,
    )
    return chosen, ranks, top_ids.int(), top_values
