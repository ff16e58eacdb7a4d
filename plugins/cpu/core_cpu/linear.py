import torch
from torch import Tensor

from core_cpu.launch import by_head, by_row, dense, empty, launch
from core_cpu.panels import PanelWeight


def linear(x: Tensor, weight: PanelWeight, bias: Tensor | None) -> Tensor:
    rows = by_row(x, weight.inputs)
    out = empty((*x.shape[:-1], weight.outputs))
    launch("linear", out, rows, rows.stride(0), *weight.arguments, bias, rows.shape[0])
    return out


def grouped_linear(x: Tensor, weight: PanelWeight, offsets: Tensor) -> Tensor:
    out = empty((x.shape[0], weight.outputs))
    x, offsets = dense(x, width=weight.inputs), dense(offsets, torch.int32, weight.stack + 1)
    launch("grouped_linear", out, x, offsets, *weight.arguments, weight.stack)
    return out


def head_linear(x: Tensor, weight: PanelWeight) -> Tensor:
    shape = (x.shape[0], weight.stack)
    x, out = by_head(x, (*shape, weight.inputs), spaced=True), empty((*shape, weight.outputs))
    launch("head_linear", out, x, *x.stride()[:2], *weight.arguments, *shape)
    return out


def embedding(ids: Tensor, weight: PanelWeight, dtype: torch.dtype) -> Tensor:
    out = empty((*ids.shape, weight.inputs))
    launch("embedding", out, dense(ids, torch.int32), *weight.arguments, ids.numel())
    return out
