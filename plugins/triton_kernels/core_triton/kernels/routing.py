"""Selects each token's experts, and sorts the choices by expert, all on the device."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from core.ops import RouteSpec
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.numerics import sigmoid, softplus


@kernel
def select_experts(
    ids: tl.pi32_t,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.pointer_type,
    tokens: tl.int32,
    SCORING: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    NORM: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    lane = tl.arange(0, PADDED_GROUPS * PADDED_SIZE)[None, :]
    real = (lane // PADDED_SIZE < GROUPS) & (lane % PADDED_SIZE < SIZE)
    expert = lane // PADDED_SIZE * SIZE + lane % PADDED_SIZE
    own_logits = logits + tl.minimum(token, tokens - 1) * (GROUPS * SIZE + SHARED_GATE)
    x = tl.load(own_logits + expert, real, -1e30)
    if SCORING == "sigmoid":
        scores = 1 / (1 + tl.exp(-x))
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(x))
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    biased = scores if bias is None else scores + tl.load(bias + expert, real, 0.0)
    # Even a row of NaN must select experts that exist.
    biased = tl.where(real, tl.where(biased > -1e30, biased, -1e30), float("-inf"))

    if TOP_GROUPS < GROUPS:
        grouped = tl.reshape(biased, (ROWS, PADDED_GROUPS, PADDED_SIZE))
        member, group = tl.arange(0, PADDED_SIZE)[None, None, :], tl.arange(0, PADDED_GROUPS)
        rest, group_scores = grouped, tl.full((ROWS, PADDED_GROUPS), 0, tl.float32)
        for _ in tl.static_range(GROUP_BEST):
            group_scores += tl.max(rest, 2)
            rest = tl.where(member == tl.argmax(rest, 2, keep_dims=True), float("-inf"), rest)
        others, own = group_scores[:, None, :], group_scores[:, :, None]
        ahead = (others > own) | ((others == own) & (group[None, None, :] < group[None, :, None]))
        allowed = tl.sum(ahead.to(tl.int32), 2, keep_dims=True) < TOP_GROUPS
        biased = tl.reshape(tl.where(allowed, grouped, float("-inf")), biased.shape)

    place = tl.arange(0, PADDED_K)[None, :]
    chosen, chosen_scores = (
        tl.full((ROWS, PADDED_K), 0, tl.int32),
        tl.full((ROWS, PADDED_K), 0, tl.float32),
    )
    for turn in range(TOP_K):
        if table is None:
            best = tl.argmax(biased, 1, keep_dims=True)
        else:
            token_id = tl.load(token_ids + tl.minimum(token, tokens - 1))
            listed = tl.load(table + token_id * TOP_K + turn)
            best = listed // SIZE * PADDED_SIZE + listed % SIZE
        score = tl.sum(tl.where(lane == best, scores, 0.0), 1, keep_dims=True)
        chosen = tl.where(place == turn, best // PADDED_SIZE * SIZE + best % PADDED_SIZE, chosen)
        chosen_scores = tl.where(place == turn, score, chosen_scores)
        biased = tl.where(lane == best, float("-inf"), biased)
    if NORM == 1:
        chosen_scores /= tl.sum(chosen_scores, 1, keep_dims=True) + 1e-20
    elif NORM != 0:
        powers = tl.where(
            chosen_scores > 0, tl.exp2(tl.log2(tl.maximum(chosen_scores, 1e-30)) * NORM), 0.0
        )
        chosen_scores /= tl.exp2(tl.log2(tl.sum(powers, 1, keep_dims=True)) / NORM) + 1e-20
    shared_weight = sigmoid(tl.load(own_logits + GROUPS * SIZE)) if SHARED_GATE else 1.0
    at, mask = token * (TOP_K + SHARED) + place, (token < tokens) & (place < TOP_K + SHARED)
    tl.store(ids + at, tl.where(place < TOP_K, chosen, place + (GROUPS * SIZE - TOP_K)), mask)
    tl.store(weights + at, tl.where(place < TOP_K, chosen_scores * SCALE, shared_weight), mask)


def route(
    logits: Tensor,
    bias: Tensor | None,
    spec: RouteSpec,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tokens, groups = len(logits), spec.groups if spec.top_groups < spec.groups else 1
    size, choices = spec.experts // groups, spec.top_k + spec.shared
    ids = logits.new_empty(tokens, choices, dtype=torch.int32)
    weights = logits.new_empty(tokens, choices)
    rows = max(4, 256 // ceil_pow2(spec.experts))
    launch(
        select_experts,
        (cdiv(tokens, rows),),
        *(ids, weights, logits.contiguous(), bias, table, token_ids, tokens),
        SCORING=spec.scoring,
        TOP_K=spec.top_k,
        SHARED=spec.shared,
        SHARED_GATE=int(spec.shared_gate),
        GROUPS=groups,
        SIZE=size,
        TOP_GROUPS=spec.top_groups,
        GROUP_BEST=spec.group_best,
        NORM=float(spec.norm),
        SCALE=float(spec.scale),
        ROWS=rows,
        PADDED_K=ceil_pow2(choices),
        PADDED_GROUPS=ceil_pow2(groups),
        PADDED_SIZE=ceil_pow2(size),
    )
    return ids, weights


@kernel
def keep_local(
    local_ids: tl.pi32_t,
    local_weights: tl.tensor,
    ids: tl.pi32_t,
    weights: tl.pointer_type,
    count: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    absent: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + at, at < count, -1)
    here = (expert >= start) & (expert < stop)
    tl.store(local_ids + at, tl.where(here, expert - start, absent), at < count)
    tl.store(local_weights + at, tl.load(weights + at, here, 0.0), at < count)


def local_experts(
    ids: Tensor, weights: Tensor, start: int, stop: int, absent: int
) -> tuple[Tensor, Tensor]:
    out, count = (ids.new_empty(ids.shape), weights.new_empty(ids.shape)), ids.numel()
    arguments = (ids.contiguous(), weights.contiguous(), count, start, stop, absent)
    launch(keep_local, (cdiv(count, 512),), *out, *arguments, BLOCK=512)
    return out


@kernel
def sort_by_expert(
    order: tl.pi32_t,
    blocks: tl.pi32_t,
    ids: tl.pi32_t,
    count: tl.int32,
    rows: tl.int32,
    slack: tl.int32,
    divisor: tl.int32,
    block_count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes one expert. If n choices go to the experts before e, e's blocks begin at
    (n + e * slack) // divisor. That has room for any routing, so the programs are independent."""
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    first = 0
    for start in range(0, count, BLOCK):
        earlier = tl.load(ids + start + lane, start + lane < count, expert) < expert
        first += tl.sum(earlier.to(tl.int32), 0)
    end = first
    for start in range(0, count, BLOCK):
        own = (tl.load(ids + start + lane, start + lane < count, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, start + lane, own > 0)
        end += tl.sum(own, 0)

    first_block = (first + expert * slack) // divisor
    end_block = (end + (expert + 1) * slack) // divisor
    end_block = tl.where(expert == tl.num_programs(0) - 1, block_count, end_block)
    for start in range(first_block, end_block, BLOCK):
        block = start + lane
        entry, mask = blocks + 3 * block, block < end_block
        tl.store(entry, expert, mask)
        tl.store(entry + 1, first + (block - first_block) * rows, mask)
        tl.store(entry + 2, end, mask)


class Alignment(NamedTuple):
    """The routing choices, sorted by expert and cut into blocks that each have one expert."""

    order: Tensor
    """Indices into the flattened ids, sorted by expert."""
    blocks: Tensor
    """For each block of rows: its expert, its start in `order`, and its expert's end there."""


def align(ids: Tensor, experts: int, rows: int) -> Alignment:
    count = ids.numel()
    # With few choices, a block for each is fewer than a partial block for each expert.
    slack, divisor = (0, 1) if count <= experts else (rows - 1, rows)
    block_count = (count + experts * slack) // divisor
    out = Alignment(ids.new_empty(count), ids.new_empty(block_count, 3))
    numbers = (count, rows, slack, divisor, block_count)
    launch(sort_by_expert, (experts,), *out, ids.contiguous(), *numbers, BLOCK=1024)
    return out
