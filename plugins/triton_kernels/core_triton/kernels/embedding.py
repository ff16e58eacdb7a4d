"""Looks tokens up in a quantised matrix, which a tied head can therefore share."""

import math

import torch
import triton.language as tl
from torch import Tensor

from core.weights import Weight
from core_triton.kernels.decoding import load_values, row_tables
from core_triton.kernels.launch import cdiv, kernel, launch
from core_triton.kernels.linear import layout_of, weight_arguments
from core_triton.kernels.numerics import narrow

_ROWS, _DEPTH = 8, 256


@kernel
def look_up(
    out: tl.tensor,
    ids: tl.pi32_t,
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    outer_scales: tl.tensor,
    outer_offsets: tl.tensor,
    tokens: tl.int32,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    row = tl.load(ids + token, token < tokens, 0).to(tl.int64)
    tables = row_tables(scales, offsets, outer_scales, outer_offsets, row, W)
    values = load_values(weight + row * W.pitch, tables, step, W, RUN, DEPTH)
    if W.outer == "last":
        values *= tl.load(tables[2]).to(tl.float32)[:, None]
    column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    at = token.to(tl.int64)[:, None] * W.inputs + column
    mask = (token < tokens)[:, None] & (column < W.inputs)
    tl.store(out + at, narrow(values, out.dtype.element_ty), mask)


def embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    layout = layout_of(weight.packing, weight.outputs, weight.inputs, "float32", False)
    out = ids.new_empty(*ids.shape, weight.inputs, dtype=dtype)
    launch(
        look_up,
        (cdiv(ids.numel(), _ROWS), cdiv(weight.inputs, _DEPTH)),
        *(out, ids.contiguous(), *weight_arguments(weight), ids.numel()),
        W=layout,
        ROWS=_ROWS,
        DEPTH=_DEPTH,
        RUN=math.gcd(_DEPTH, layout.group),
    )
    return out
