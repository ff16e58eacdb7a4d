"""Elementwise kernels that scale a value: by an activated gate, or by a soft cap."""

import torch
import triton.language as tl
from torch import Tensor

from core_triton.kernels.activations import apply_activation
from core_triton.kernels.launch import aligned_rows, cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.numerics import narrow, tanh

_BLOCK = 2048


@kernel
def multiply_by_gate(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    tokens: tl.int32,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    scalar_stride: tl.int32,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    PER_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A gate for each value has `gate_stride`, and a gate of one column has `scalar_stride`."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (column < WIDTH)
    if PER_VALUE:
        gates = tl.load(gate + token * gate_stride + column, mask, 0.0)
    else:
        gates = tl.load(gate + token * scalar_stride, token < tokens, 0.0)
    values = tl.load(x + token * x_stride + column, mask, 0.0).to(tl.float32)
    values *= apply_activation(gates.to(tl.float32), KIND)
    tl.store(out + token * WIDTH + column, narrow(values, out.dtype.element_ty), mask)


def gated_mul(x: Tensor, gate: Tensor, kind: str) -> Tensor:
    x, per_value = aligned_rows(x), gate.shape[1] > 1
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    if per_value:
        gate = aligned_rows(gate)
    strides = (gate.stride(0), 0) if per_value else (0, gate.stride(0) if len(gate) > 1 else 0)
    columns = min(ceil_pow2(width), 1024)
    launch(
        multiply_by_gate,
        (cdiv(tokens, _BLOCK // columns), cdiv(width, columns)),
        *(out, x, gate, tokens, x.stride(0), *strides),
        WIDTH=width,
        KIND=kind,
        PER_VALUE=per_value,
        ROWS=_BLOCK // columns,
        COLUMNS=columns,
    )
    return out


@kernel
def cap_logits(
    out: tl.tensor,
    logits: tl.tensor,
    stride: tl.int64,
    cap: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, cap * tanh(values / cap), column < WIDTH)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    logits, (rows, width) = aligned_rows(logits), logits.shape
    out = logits.new_empty(rows, width, dtype=torch.float32)
    arguments = (out, logits, logits.stride(0), float(cap))
    launch(cap_logits, (rows, cdiv(width, _BLOCK)), *arguments, WIDTH=width, BLOCK=_BLOCK)
    return out
