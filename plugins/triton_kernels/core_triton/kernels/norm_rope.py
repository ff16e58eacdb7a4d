"""Norms and rotates all of a layer's queries and keys in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from core.ops import NormRopeSpec
from core_triton.kernels.launch import aligned_rows, cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.numerics import narrow


@dataclass(frozen=True)
class _Shape:
    """One input's `Heads`, and which of a token's programs take it, as a compile-time constant."""

    heads: int
    width: int
    normed: bool
    weighted: bool
    ratio: int
    rows: int
    columns: int
    first: int
    stop: int


@triton.jit
def _rotate_heads(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    position: tl.tensor,
    table: tl.tensor,
    eps: tl.tensor,
    ROTARY: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """x points at one token's heads."""
    head = (tl.program_id(1) - S.first) * S.rows + tl.arange(0, S.rows)[:, None]
    column = tl.arange(0, S.columns)[None, :]
    mask, at = (head < S.heads) & (column < S.width), head * S.width + column
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    if S.normed:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / S.width + eps)
    if S.weighted:
        values *= tl.load(weight + column, column < S.width, 0.0).to(tl.float32)
    angles = table + (position // S.ratio * S.ratio).to(tl.int64) * ROTARY
    WIDTH: tl.constexpr = S.width
    values = rotate_last(values, angles, 1.0, WIDTH, ROTARY)
    out += tl.program_id(0).to(tl.int64) * (S.heads * S.width)
    tl.store(out + at, narrow(values, out.dtype.element_ty), mask)


@triton.jit
def rotate_last(
    x: tl.tensor, angles: tl.tensor, direction: tl.tensor, WIDTH: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    """Rotate the adjacent pairs that end at column WIDTH of x, by one row of the rope table.

    A value's partner is their sum less itself. `tl.split` would move x through shared memory.
    """
    column = tl.arange(0, x.shape[1])[None, :] - (WIDTH - ROTARY)
    rotating = (column >= 0) & (column < ROTARY)
    cos = tl.load(angles + column // 2, rotating, 1.0)
    sin = tl.load(angles + ROTARY // 2 + column // 2, rotating, 0.0)
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2))
    partners = tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, x.shape)
    return x * cos + partners * tl.where(column % 2 == 1, sin * direction, -sin * direction)


@kernel
def norm_and_rotate(
    outputs: tl.tensor,
    inputs: tl.tensor,
    strides: tl.tensor,
    weights: tl.tensor,
    positions: tl.pi32_t,
    table: tl.tensor,
    eps: tl.float32,
    ROTARY: tl.constexpr,
    SHAPES: tl.constexpr,
) -> None:
    """The first four parameters are tuples, with an item for each input."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    for i in tl.static_range(len(SHAPES)):
        if (block >= SHAPES[i].first) & (block < SHAPES[i].stop):
            x = inputs[i] + token * strides[i]
            _rotate_heads(outputs[i], x, weights[i], position, table, eps, ROTARY, SHAPES[i])


def norm_rope(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    positions: Tensor,
    table: Tensor,
    spec: NormRopeSpec,
) -> list[Tensor]:
    shapes, first = [], 0
    for each in spec.tensors:
        columns = ceil_pow2(each.width)
        rows = min(ceil_pow2(each.count), max(1, 2048 // columns))
        stop = first + cdiv(each.count, rows)
        options = (each.normed, each.weighted, each.ratio)
        shapes.append(_Shape(each.count, each.width, *options, rows, columns, first, stop))
        first = stop
    sources = tuple(map(aligned_rows, inputs))
    outputs = [inputs[0].new_empty(len(positions), each.count, each.width) for each in spec.tensors]
    launch(
        norm_and_rotate,
        (len(positions), first),
        *(tuple(outputs), sources, tuple(x.stride(0) for x in sources)),
        tuple(table if weight is None else weight for weight in weights),  # the table is not read
        *(positions, table, spec.eps),
        ROTARY=spec.rotary_dim,
        SHAPES=tuple(shapes),
    )
    return outputs
