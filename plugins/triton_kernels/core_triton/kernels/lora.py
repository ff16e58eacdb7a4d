"""LoRA updates in two launches: `shrink` multiplies by A, and `expand` by B.

Tokens are not sorted by adapter. A tile of consecutive tokens has a program for each distinct
adapter that it may hold, and the programs that find none return at once. A prompt's tiles have one
adapter each. No launch depends on a value, so a captured step serves any mixture of adapters.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.ops import LoraWeight
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, register_limit, unit_stride
from core_triton.kernels.numerics import dot, narrow

_ROWS, _DEPTH, _COLUMNS = 16, 64, 128
_MAX_SPLITS = 8  # of the inputs, so that a decode has enough programs; `expand` sums them


@triton.jit
def _find_rows(
    slots: tl.tensor,
    ids: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's matrix or -1, which of its tile's rows use that, and their places.

    A token has `width` rows, and a slot has `count` matrices.
    """
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    j, nth = tl.program_id(1) % width, tl.program_id(1) // width
    place, own = token * width + j, tl.zeros((ROWS,), tl.int32) + j
    if ids is not None:
        own = tl.load(ids + place, token < tokens, 0)
    if places is not None:
        place = tl.load(places + place, token < tokens, 0)
    slot = tl.load(slots + token, token < tokens, -1)
    matrices = tl.where((slot >= 0) & (own < count), slot * count + own, -1)
    matrix = tl.max(matrices)
    for _ in range(nth):
        matrix = tl.max(tl.where(matrices < matrix, matrices, -1))
    return matrix.to(tl.int64), (matrices == matrix)[:, None], place[:, None]


@kernel
def shrink(
    low: tl.tensor,
    x: tl.tensor,
    token_stride: tl.int64,
    row_stride: tl.int64,
    a: tl.tensor,
    ranks: tl.pi32_t,
    slots: tl.pi32_t,
    ids: tl.pointer_type,
    places: tl.pointer_type,
    tokens: tl.int32,
    width: tl.int32,
    count: tl.int32,
    SECTIONS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Fill low [rows, sections, splits, rank] with each split's part of x times A."""
    matrix, used, place = _find_rows(slots, ids, places, tokens, width, count, ROWS)
    split, section = tl.program_id(2) % SPLITS, tl.program_id(2) // SPLITS % SECTIONS
    first = tl.program_id(2) // (SPLITS * SECTIONS) * RANKS
    rank = tl.load(ranks + matrix * SECTIONS + section, matrix >= 0, 0)
    if first < rank:
        r = first + tl.arange(0, RANKS)[None, :]
        rows = x + place // width * token_stride + place % width * row_stride
        factor = a + ((matrix * SECTIONS + section) * MAX_RANK + r) * INPUTS
        sums = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
            k = start + tl.arange(0, DEPTH)
            values = tl.load(rows + k[None, :], used & (k[None, :] < INPUTS), 0.0)
            weights = tl.load(factor + k[:, None], (r < rank) & (k[:, None] < INPUTS), 0.0)
            if values.dtype != weights.dtype:
                sums = dot(values.to(tl.float32), weights.to(tl.float32), sums)
            else:
                sums = dot(values, weights, sums)
        at = ((place.to(tl.int64) * SECTIONS + section) * SPLITS + split) * MAX_RANK + r
        tl.store(low + at, sums, used & (r < rank))


@kernel
def expand(
    out: tl.tensor,
    token_stride: tl.int64,
    row_stride: tl.int64,
    low: tl.tensor,
    b: tl.tensor,
    bounds: tl.pi32_t,
    ranks: tl.pi32_t,
    slots: tl.pi32_t,
    ids: tl.pointer_type,
    places: tl.pointer_type,
    tokens: tl.int32,
    width: tl.int32,
    count: tl.int32,
    SECTIONS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """Add the sum of low's splits, times B, to out."""
    matrix, used, place = _find_rows(slots, ids, places, tokens, width, count, ROWS)
    section = tl.program_id(2) % SECTIONS
    # The rounding changes no bound. It shows the compiler that wide loads are aligned.
    start = tl.load(bounds + section) // ALIGNMENT * ALIGNMENT
    stop = tl.load(bounds + section + 1) // ALIGNMENT * ALIGNMENT
    start += tl.program_id(2) // SECTIONS * COLUMNS
    rank = tl.load(ranks + matrix * SECTIONS + section, matrix >= 0, 0)
    if (rank > 0) & (start < stop):
        column = start + tl.arange(0, COLUMNS)[None, :]
        parts = low + (place.to(tl.int64) * SECTIONS + section) * SPLITS * MAX_RANK
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, rank, RANKS):
            r = first + tl.arange(0, RANKS)
            values = tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                own = parts + split * MAX_RANK + r[None, :]
                values += tl.load(own, used & (r[None, :] < rank), 0.0)
            factor = b + (matrix * MAX_RANK + r[:, None]) * OUTPUTS + column
            weights = tl.load(factor, (r[:, None] < rank) & (column < stop), 0.0)
            if out.dtype.element_ty != weights.dtype:
                sums = dot(values, weights.to(tl.float32), sums)
            else:
                sums = dot(narrow(values, weights.dtype), weights, sums)
        at = out + place // width * token_stride + place % width * row_stride + column
        total = tl.load(at, used & (column < stop), 0.0).to(tl.float32) + sums
        tl.store(at, narrow(total, out.dtype.element_ty), used & (column < stop))


def lora(
    out: Tensor,
    x: Tensor,
    weight: LoraWeight,
    slots: Tensor,
    ids: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    (tokens, width, outputs), x = out.shape, unit_stride(x)
    slot_count, matrices, sections, max_rank, inputs = weight.a.shape
    splits, ranks = min(_MAX_SPLITS, cdiv(inputs, 8 * _DEPTH)), min(ceil_pow2(max_rank, 16), 32)
    distinct = min(_ROWS, slot_count * (1 if ids is None else matrices))
    grid = (cdiv(tokens, _ROWS), width * distinct)
    low = x.new_empty(tokens * width, sections, splits, max_rank, dtype=torch.float32)
    ids = None if ids is None else ids.contiguous()
    rows = (weight.ranks, slots, ids, places, tokens, width, matrices)
    shape = {"SECTIONS": sections, "MAX_RANK": max_rank}
    shape |= {"SPLITS": splits, "ROWS": _ROWS, "RANKS": ranks} | register_limit(warps=4)
    launch(
        shrink,
        (*grid, splits * sections * cdiv(max_rank, ranks)),
        *(low, x, *_strides(x), weight.a, *rows),
        INPUTS=inputs,
        DEPTH=_DEPTH,
        **shape,
    )
    launch(
        expand,
        (*grid, sections * cdiv(max(weight.sections), _COLUMNS)),
        *(out, *_strides(out), low, weight.b, weight.bounds, *rows),
        OUTPUTS=outputs,
        COLUMNS=_COLUMNS,
        ALIGNMENT=math.gcd(16, *weight.sections),
        **shape,
    )


def _strides(x: Tensor) -> tuple[int, int]:
    """A dimension of size 1 may have any stride, which would make another variant of a kernel."""
    return x.stride(0) if len(x) > 1 else x.shape[2], x.stride(1) if x.shape[1] > 1 else 0
