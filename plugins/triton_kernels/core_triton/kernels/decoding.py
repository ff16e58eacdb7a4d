"""Turns a tile of a quantised weight into values, in registers.

`W` is a `linear.WeightLayout`. `tables` points at each row's scales, offsets, outer scales and
outer offsets; where the packing lacks one, it is never read.
"""

import triton
import triton.language as tl

from core_triton.kernels.numerics import decode, scale_value


@triton.jit
def load_tile(
    rows: tl.tensor,
    step: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAST: tl.constexpr = 0.0,
) -> tl.tensor:
    """The `step`-th tile of rows that are `WIDTH` long, with `PAST` beyond their end."""
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if WIDTH % COLUMNS == 0:
        out = tl.load(rows[:, None] + column)
    else:
        out = tl.load(rows[:, None] + column, column < WIDTH, PAST)
    return out


@triton.jit
def _plane(
    rows: tl.tensor, step: tl.tensor, BITS: tl.constexpr, W: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """The bits that one bit plane (see `planes.py`) contributes to a tile of codes."""
    BELOW: tl.constexpr = W.format.bits // (2 * BITS) * (2 * BITS)
    data = load_tile(rows + W.padded * BELOW // 8, step, DEPTH * BITS // 8, W.padded * BITS // 8)
    if BITS == 8:
        codes = data.to(tl.int32)
    else:
        shifts = tl.arange(0, 8 // BITS)[None, None, :] * BITS
        fields = (data.to(tl.int32)[:, :, None] >> shifts) & ((1 << BITS) - 1)
        codes = tl.reshape(fields, (rows.shape[0], DEPTH))
    return codes << BELOW


@triton.jit
def load_codes(rows: tl.tensor, step: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    if W.format.bits == 8:
        codes = load_tile(rows, step, DEPTH, W.inputs)
    else:
        codes = tl.full((rows.shape[0], DEPTH), 0, tl.int32)
        for power in tl.static_range(4):
            if W.format.bits & (1 << power):
                codes |= _plane(rows, step, 1 << power, W, DEPTH)
    return codes


@triton.jit
def row_tables(
    scales: tl.tensor,
    offsets: tl.tensor,
    outer_scales: tl.tensor,
    outer_offsets: tl.tensor,
    row: tl.tensor,
    W: tl.constexpr,
) -> tl.tuple:
    """The `tables` of those rows of the weight."""
    inner, outer = row // W.height * W.groups, row * W.outer_groups
    return scales + inner, offsets + inner, outer_scales + outer, outer_offsets + outer


@triton.jit
def _per_run(
    table: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A table's entry for each run of columns in a tile, as [rows, runs], or [rows, 1] if
    the tile lies within one group. No run straddles two groups."""
    if GROUP == 0:
        out = tl.load(table)[:, None]
    elif GROUP % DEPTH == 0:
        out = tl.load(table + step * DEPTH // GROUP)[:, None]
    elif GROUP == RUN:
        out = load_tile(table, step, DEPTH // RUN, GROUPS)
    else:
        group = (step * DEPTH + tl.arange(0, DEPTH // RUN) * RUN) // GROUP
        out = tl.load(table[:, None] + tl.minimum(group, GROUPS - 1)[None, :])
    return out


@triton.jit
def _spread(per_run: tl.tensor, RUN: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Repeat each run's entry for its columns."""
    ROWS: tl.constexpr = per_run.shape[0]
    repeated = tl.broadcast_to(per_run[:, :, None], (ROWS, DEPTH // RUN, RUN))
    return tl.reshape(repeated, (ROWS, DEPTH))


@triton.jit
def scale_of(stored: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """One of the weight's scales or additive offsets, as fp32."""
    if W.scale_type == "e4m3fn":  # from a byte, since not every target converts it
        FORMAT: tl.constexpr = W.scale_format
        out = decode(stored, FORMAT)
    elif W.scale_type == "int8":
        out = stored.to(tl.float32)
    else:
        out = scale_value(stored)
    return out


@triton.jit
def load_values(
    rows: tl.tensor,
    tables: tl.tuple,
    step: tl.tensor,
    W: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile's values in fp32, but for an outer scale that is applied `last`. `RUN` is the greatest
    common divisor of `DEPTH` and the group."""
    FORMAT: tl.constexpr = W.format  # Triton 3.6 cannot pass an attribute on directly
    GROUP: tl.constexpr = W.group
    GROUPS: tl.constexpr = W.groups
    OUTER: tl.constexpr = W.outer_group
    OUTERS: tl.constexpr = W.outer_groups
    scales, offsets, outer_scales, outer_offsets = tables

    scale = scale_of(_per_run(scales, step, GROUP, GROUPS, RUN, DEPTH), W)
    if W.outer == "first":
        scale *= _per_run(outer_scales, step, OUTER, OUTERS, RUN, DEPTH).to(tl.float32)
    codes = load_codes(rows, step, W, DEPTH)
    values = decode(codes, FORMAT) if codes.dtype.is_int() else codes.to(tl.float32)
    if W.offset == "zero_point":
        zero = _per_run(offsets, step, GROUP, GROUPS, RUN, DEPTH).to(tl.float32)
        values -= _spread(zero, RUN, DEPTH)
    values *= _spread(scale, RUN, DEPTH)
    if W.offset == "additive":
        offset = scale_of(_per_run(offsets, step, GROUP, GROUPS, RUN, DEPTH), W)
        if W.outer == "first":
            offset *= _per_run(outer_offsets, step, OUTER, OUTERS, RUN, DEPTH).to(tl.float32)
        values += _spread(offset, RUN, DEPTH)
    return values
