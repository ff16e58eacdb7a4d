"""The ops that read a weight in panels."""

import torch
from torch import Tensor

from core_cpu.launch import as_heads, as_rows, contiguous, empty, launch
from core_cpu.library import int8_units
from core_cpu.panels import PanelWeight


def linear(x: Tensor, weight: PanelWeight, bias: Tensor | None) -> Tensor:
    rows = as_rows(x, weight.input_width(x))
    out = empty((*x.shape[:-1], weight.outputs))
    launch("linear", out, rows, rows.stride(0), *weight.arguments, bias, rows.shape[0])
    return out


def int8_linear(x: Tensor, weight: PanelWeight, bias: Tensor | None) -> Tensor:
    rows = as_rows(x, weight.input_width(x))
    out, options = empty((*x.shape[:-1], weight.outputs)), (rows.shape[0], bool(int8_units()))
    launch("int8_linear", out, rows, rows.stride(0), None, *weight.arguments, bias, *options)
    return out


def grouped_linear(
    x: Tensor, weight: PanelWeight, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    return _grouped("grouped_linear", x, weight, offsets, bias)


def int8_grouped_linear(
    x: Tensor, weight: PanelWeight, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    return _grouped("int8_linear", x, weight, offsets, bias, bool(int8_units()))


def _grouped(
    kernel: str,
    x: Tensor,
    weight: PanelWeight,
    offsets: Tensor,
    bias: Tensor | None,
    *options: bool,
) -> Tensor:
    out = empty((x.shape[0], weight.outputs))
    x = contiguous(x, width=weight.input_width(x))
    offsets = contiguous(offsets, torch.int32, weight.stack + 1)
    if bias is not None:
        bias = contiguous(bias).view(weight.stack, weight.outputs)
    launch(kernel, out, x, x.shape[1], offsets, *weight.arguments, bias, weight.stack, *options)
    return out


def head_linear(x: Tensor, weight: PanelWeight) -> Tensor:
    shape = (x.shape[0], weight.stack)
    x = as_heads(x, (*shape, weight.inputs), strided_heads=True)
    out = empty((*shape, weight.outputs))
    launch("head_linear", out, x, *x.stride()[:2], *weight.arguments, *shape)
    return out


def embedding(ids: Tensor, weight: PanelWeight, dtype: torch.dtype) -> Tensor:
    out = empty((*ids.shape, weight.inputs))
    launch("embedding", out, contiguous(ids, torch.int32), *weight.arguments, ids.numel())
    return out
