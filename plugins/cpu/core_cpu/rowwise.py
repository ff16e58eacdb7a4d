from functools import partial

import torch
from torch import Tensor

from core_cpu.abi import ACTIVATIONS
from core_cpu.launch import by_head, dense, empty, launch


def _norm(
    centre: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    width = weight.numel()
    if residual is not None and residual.shape != x.shape:
        x, residual = x + residual, None
    x = total = dense(x, width=width)
    if residual is not None:
        residual, total = dense(residual), empty(x.shape)
    out = empty(x.shape)
    launch("norm", out, total, x, residual, weight, bias, eps, centre, x.numel() // width, width)
    return out, total


rms_norm = partial(_norm, False)
layer_norm = partial(_norm, True)


def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    positions = dense(positions, torch.int32)

    def rotate(x: Tensor) -> Tensor:
        shape = (positions.numel(), *x.shape[1:])
        x, out = by_head(x, shape), empty(shape)
        launch("rope", out, x, x.stride(0), positions, table, interleaved, *shape, table.shape[1])
        return out

    return rotate(q), rotate(k)


def activation(x: Tensor, kind: str, gated: bool) -> Tensor:
    width = x.shape[-1] // 2 if gated else x.shape[-1]
    out = empty((*x.shape[:-1], width))
    launch("activation", out, dense(x), ACTIVATIONS[kind], gated, out.numel() // width, width)
    return out
