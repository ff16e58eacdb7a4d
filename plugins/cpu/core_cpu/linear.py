import torch
from torch import Tensor

from core_cpu.launch import by_row, dense, empty, launch
from core_cpu.panels import PanelWeight


def linear(x: Tensor, weight: PanelWeight, bias: Tensor | None) -> Tensor:
    rows = by_row(x, weight.inputs)
    out = empty((*x.shape[:-1], weight.outputs))
    launch("linear", out, rows, rows.stride(0), *weight.arguments, bias, rows.shape[0])
    return out


def embedding(ids: Tensor, weight: PanelWeight, dtype: torch.dtype) -> Tensor:
    out = empty((*ids.shape, weight.inputs))
    launch("embedding", out, dense(ids, torch.int32), *weight.arguments, ids.numel())
    return out
