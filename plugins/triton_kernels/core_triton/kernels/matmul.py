"""One matmul kernel for every weight format, for linear layers and for stacks of experts.

It computes W x' rather than x W'. The weights then fill the long side of a matrix instruction even
when there are few tokens, and they are the operand that may come from registers, where they are
decoded.
"""

import triton
import triton.language as tl

from core_triton.kernels.launch import kernel
from core_triton.kernels.numerics import decode, dot, narrow, scale_value, widen
from core_triton.kernels.splits import is_last

_GROUP_M = tl.constexpr(8)  # blocks of tokens that run together, and share weights through L2


@triton.jit
def _load(
    rows: tl.tensor, step: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The `step`-th tile of rows that are `WIDTH` long, with zeros past their end."""
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if WIDTH % COLUMNS == 0:
        out = tl.load(rows[:, None] + column)
    else:
        out = tl.load(rows[:, None] + column, column < WIDTH, 0.0)
    return out


@triton.jit
def _plane(
    rows: tl.tensor, step: tl.tensor, BITS: tl.constexpr, W: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """The bits that one bit plane (see `planes.py`) contributes to a tile of codes."""
    BELOW: tl.constexpr = W.format.bits // (2 * BITS) * (2 * BITS)
    data = _load(rows + W.padded * BELOW // 8, step, DEPTH * BITS // 8, W.padded * BITS // 8)
    if BITS == 8:
        codes = data.to(tl.int32)
    else:
        shifts = tl.arange(0, 8 // BITS)[None, None, :] * BITS
        fields = (data.to(tl.int32)[:, :, None] >> shifts) & ((1 << BITS) - 1)
        codes = tl.reshape(fields, (rows.shape[0], DEPTH))
    return codes << BELOW


@triton.jit
def _codes(rows: tl.tensor, step: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    if W.format.bits == 8:
        codes = _load(rows, step, DEPTH, W.inputs)
    else:
        codes = tl.full((rows.shape[0], DEPTH), 0, tl.int32)
        for power in tl.static_range(4):
            if W.format.bits & (1 << power):
                codes |= _plane(rows, step, 1 << power, W, DEPTH)
    return codes


@triton.jit
def _step(
    sums: tl.tensor, sources: tl.tuple, step: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    FORMAT: tl.constexpr = W.format  # Triton 3.6 cannot pass an attribute on directly
    x_rows, x_scales, rows, scales = sources
    x = tl.trans(_load(x_rows, step, DEPTH * W.input_bits // 8, (W.inputs * W.input_bits + 7) // 8))
    if W.kind == "plain":
        sums = dot(_load(rows, step, DEPTH, W.inputs), x, sums)
    elif W.kind == "scaled":
        codes = _load(rows, step, DEPTH // 2, W.padded // 2)
        exponents = _load(scales, step, DEPTH // 32, W.groups)
        INPUT: tl.constexpr = W.input_type
        if W.input_group:
            x_exponents = _load(x_scales, step, DEPTH // 32, W.groups)
            sums = tl.dot_scaled(codes, exponents, "e2m1", x, x_exponents, INPUT, sums)
        else:
            sums = tl.dot_scaled(codes, exponents, "e2m1", x, None, INPUT, sums)
    elif W.scaling == "first":
        if W.group and W.group < DEPTH:
            own = scale_value(_load(scales, step, DEPTH // W.group, W.groups))[:, :, None]
        else:
            own = scale_value(tl.load(scales + step * DEPTH // (W.group or W.inputs)))[
                :, None, None
            ]
        codes = _codes(rows, step, W, DEPTH)
        values = decode(codes, FORMAT) if codes.dtype.is_int() else codes.to(tl.float32)
        values = tl.reshape(values, (own.shape[0], own.shape[1], DEPTH // own.shape[1])) * own
        sums = dot(narrow(tl.reshape(values, codes.shape), x.dtype), x, sums)
    else:
        weights = widen(_codes(rows, step, W, DEPTH), FORMAT, x.dtype)
        if W.group or W.input_group:
            product = dot(weights, x, tl.full(sums.shape, 0, tl.float32))
            if W.group:
                product *= scale_value(tl.load(scales + step * DEPTH // W.group))[:, None]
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

    own_scales = scales + weight_row // W.height * W.groups
    own_x_scales = x_scales + source * W.input_groups
    sources = (x + source * x_stride, own_x_scales, weight + weight_row * W.pitch, own_scales)
    STEPS: tl.constexpr = (W.inputs + DEPTH - 1) // DEPTH
    start, stop, split, splits = 0, STEPS, tl.program_id(1), tl.num_programs(1)
    if SPLIT:
        start, stop = split * STEPS // splits, (split + 1) * STEPS // splits
    sums = tl.full((COLUMNS, ROWS), 0, tl.float32)
    for step in range(start, stop):
        sums = _step(sums, sources, step, W, DEPTH)

    if W.scaling == "last":
        sums *= scale_value(tl.load(own_scales))[:, None]
    if W.kind == "fp8" and not W.input_group:
        sums *= scale_value(tl.load(own_x_scales))[None, :]
    if bias is not None:  # an expert's own, since `weight_row` counts through the stack
        sums += tl.where(split == 0, tl.load(bias + weight_row).to(tl.float32), 0.0)[:, None]
    at = row.to(tl.int64)[None, :] * W.outputs + column[:, None]
    mask = live[None, :] & (column < W.outputs)[:, None]
    if SPLIT and splits > 1:
        whole = tokens.to(tl.int64) * W.outputs
        tl.store(partial + split * whole + at, sums, mask)
        if is_last(counters + tl.program_id(0), splits):
            total = tl.full((COLUMNS, ROWS), 0, tl.float32)
            # In a fixed order, so that the result does not depend on which program is last.
            for term in tl.range(splits, loop_unroll_factor=4 if COLUMNS * ROWS <= 2048 else 1):
                total += tl.load(partial + term * whole + at, mask, 0.0, cache_modifier=".cg")
            tl.store(out + at, narrow(total, out.dtype.element_ty), mask)
    else:
        tl.store(out + at, narrow(sums, out.dtype.element_ty), mask)
