"""One matmul kernel for every weight format, for linear layers and for stacks of experts.

It computes W x' rather than x W'. The weights then fill the long side of a matrix instruction even
when there are few tokens, and they are the operand that may come from registers, where they are
decoded.
"""

import triton
import triton.language as tl

from core_triton.kernels.decoding import load_codes, load_tile, load_values, row_tables, scale_of
from core_triton.kernels.launch import kernel
from core_triton.kernels.numerics import decode, dot, narrow, narrow_exact, scale_value, widen
from core_triton.kernels.splits import is_last

_GROUP_M = tl.constexpr(8)  # blocks of tokens that run together, and share weights through L2


@triton.jit
def _signed(rows: tl.tensor, step: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """A tile of int8 codes, which are stored with a bias, in two's complement."""
    WIDTH: tl.constexpr = W.inputs
    return (load_tile(rows, step, DEPTH, WIDTH, 128) ^ 128).to(tl.int8, bitcast=True)


@triton.jit
def _step(
    sums: tl.tensor,
    sources: tl.tuple,
    tables: tl.tuple,
    step: tl.tensor,
    W: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    FORMAT: tl.constexpr = W.format  # Triton 3.6 cannot pass an attribute on directly
    x_rows, x_scales, rows = sources
    scales = tables[0]
    if W.kind == "int8":
        x = tl.trans(_signed(x_rows, step, W, DEPTH))
    else:
        BYTES: tl.constexpr = (W.inputs * W.input_bits + 7) // 8
        x = tl.trans(load_tile(x_rows, step, DEPTH * W.input_bits // 8, BYTES))

    if W.kind == "plain":
        sums = dot(load_tile(rows, step, DEPTH, W.inputs), x, sums)
    elif W.kind == "int8":
        sums = tl.dot(_signed(rows, step, W, DEPTH), x, sums, out_dtype=tl.int32)
    elif W.kind == "scaled":
        codes = load_tile(rows, step, DEPTH * W.format.bits // 8, W.pitch)
        exponents = load_tile(scales, step, DEPTH // 32, W.groups)
        ELEMENT: tl.constexpr = W.element_type
        INPUT: tl.constexpr = W.input_type
        if W.input_group:
            x_exponents = load_tile(x_scales, step, DEPTH // 32, W.groups)
            sums = tl.dot_scaled(codes, exponents, ELEMENT, x, x_exponents, INPUT, sums)
        else:
            sums = tl.dot_scaled(codes, exponents, ELEMENT, x, None, INPUT, sums)
    elif W.scaling == "first":
        sums = dot(narrow(load_values(rows, tables, step, W, RUN, DEPTH), x.dtype), x, sums)
    else:
        codes, group = load_codes(rows, step, W, DEPTH), step * DEPTH // (W.group or W.inputs)
        if W.offset == "zero_point":  # the difference has at most 8 bits, which bf16 holds
            zero = tl.load(tables[1] + group).to(tl.float32)[:, None]
            weights = narrow_exact(decode(codes, FORMAT) - zero, x.dtype)
        else:
            weights = widen(codes, FORMAT, x.dtype)
        if W.group or W.input_group:
            product = dot(weights, x, tl.full(sums.shape, 0, tl.float32))
            if W.group:
                product *= scale_of(tl.load(scales + group), W)[:, None]
            if W.input_group:
                product *= scale_value(tl.load(x_scales + step * DEPTH // W.input_group))[None, :]
            sums += product
        else:
            sums = dot(weights, x, sums)
    return sums


@kernel
def multiply(
    out: tl.tensor,
    partial: tl.tensor,
    counters: tl.pi32_t,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    outer_scales: tl.tensor,
    outer_offsets: tl.tensor,
    bias: tl.tensor,
    order: tl.pi32_t,
    blocks: tl.pi32_t,
    tokens: tl.int32,
    token_blocks: tl.int32,
    copies: tl.int32,
    x_stride: tl.int64,
    W: tl.constexpr,
    GROUPED: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """If `GROUPED`, output row i is row i // copies of x, times the expert of routing choice i."""
    PER_BAND: tl.constexpr = _GROUP_M * ((W.outputs + COLUMNS - 1) // COLUMNS)
    band, within = tl.program_id(0) // PER_BAND * _GROUP_M, tl.program_id(0) % PER_BAND
    height = tl.minimum(token_blocks - band, _GROUP_M)
    block = band + within % height
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)
    weight_row = tl.minimum(column, W.outputs - 1).to(tl.int64)  # edges read a real row again

    if GROUPED:
        first, end = tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
        if first >= end:
            return
        live = first + tl.arange(0, ROWS) < end
        row = tl.load(order + tl.minimum(first + tl.arange(0, ROWS), end - 1))
        source = (row // copies).to(tl.int64)
        weight_row += tl.load(blocks + 3 * block).to(tl.int64) * W.outputs
    else:
        row = block * ROWS + tl.arange(0, ROWS)
        live = row < tokens
        source = tl.minimum(row, tokens - 1).to(tl.int64)

    tables = row_tables(scales, offsets, outer_scales, outer_offsets, weight_row, W)
    own_x_scales = x_scales + source * W.input_groups
    sources = (x + source * x_stride, own_x_scales, weight + weight_row * W.pitch)
    STEPS: tl.constexpr = (W.inputs + DEPTH - 1) // DEPTH
    start, stop, split, splits = 0, STEPS, tl.program_id(1), tl.num_programs(1)
    if SPLIT:
        start, stop = split * STEPS // splits, (split + 1) * STEPS // splits
    totals = tl.full((COLUMNS, ROWS), 0, tl.int32 if W.kind == "int8" else tl.float32)
    for step in range(start, stop):
        totals = _step(totals, sources, tables, step, W, RUN, DEPTH)

    sums = totals.to(tl.float32)
    if W.scaling == "last":
        sums *= scale_of(tl.load(tables[0]), W)[:, None]
    if W.outer == "last":
        sums *= tl.load(tables[2]).to(tl.float32)[:, None]
    if W.input_groups and not W.input_group:
        sums *= scale_value(tl.load(own_x_scales))[None, :]
    if bias is not None:  # an expert's own, since `weight_row` counts through the stack
        sums += tl.where(split == 0, tl.load(bias + weight_row).to(tl.float32), 0.0)[:, None]
    if SPLIT and splits > 1:
        TILE: tl.constexpr = ROWS * COLUMNS
        place = tl.arange(0, ROWS)[None, :] * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        partial += tl.program_id(0) * splits * TILE
        tl.store(partial + split * TILE + place, sums, live[None, :])
        last = is_last(counters + tl.program_id(0), splits)
        sums = tl.full((COLUMNS, ROWS), 0, tl.float32)
        # In a fixed order, so that the result does not depend on which program is last.
        for term in tl.range(
            tl.where(last, splits, 0), loop_unroll_factor=4 if TILE <= 2048 else 1
        ):
            sums += tl.load(partial + term * TILE + place, live[None, :], 0.0, cache_modifier=".cg")
        live &= tl.arange(0, ROWS) < tl.where(last, ROWS, 0)  # only the last one stores
    at = row.to(tl.int64)[None, :] * W.outputs + column[:, None]
    mask = live[None, :] & (column < W.outputs)[:, None]
    tl.store(out + at, narrow(sums, out.dtype.element_ty), mask)


@kernel
def gather_inputs(
    out: tl.tensor,
    x: tl.tensor,
    columns: tl.tensor,
    order: tl.pi32_t,
    blocks: tl.pi32_t,
    tokens: tl.int32,
    copies: tl.int32,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Put each row of x in the order of a permuted weight's columns, or of its expert's.

    Rows are found as in `multiply`, and `out` has one for each of its outputs."""
    block, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if GROUPED:
        first, end = tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
        if first >= end:
            return
        live = first + tl.arange(0, ROWS) < end
        row = tl.load(order + first + tl.arange(0, ROWS), live, 0).to(tl.int64)
        columns += tl.load(blocks + 3 * block).to(tl.int64) * WIDTH
    else:
        row = (block * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = row < tokens
    mask = live[:, None] & (column < WIDTH)[None, :]
    inputs = tl.load(columns + column, column < WIDTH, 0)
    values = tl.load(x + (row // copies * x_stride)[:, None] + inputs[None, :], mask)
    tl.store(out + row[:, None] * WIDTH + column[None, :], values, mask)
