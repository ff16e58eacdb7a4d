from functools import partial

import torch
from torch import Tensor

from core_cpu.abi import ACTIVATIONS
from core_cpu.launch import by_head, by_row, dense, empty, launch


def _norm(
    centre: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    shape, width = x.shape, weight.shape[-1]
    if residual is not None and residual.shape != shape:
        return _norm(centre, x + residual, None, weight, bias, eps)
    if x.dim() == 3:
        heads, rows = shape[1], by_head(x, (*shape[: 3 - weight.dim()], *weight.shape))
    else:
        heads, rows = 1, by_row(x, weight.numel())
    out, total = empty(shape), x if residual is None else empty(shape)
    launch(
        "norm",
        *(out, total, rows, rows.stride(0), None if residual is None else dense(residual)),
        *(
            weight,
            bias,
            width if weight.dim() == 2 else 0,
            eps,
            centre,
            rows.shape[0],
            heads,
            width,
        ),
    )
    return out, total


rms_norm = partial(_norm, False)
layer_norm = partial(_norm, True)


def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    positions = dense(positions, torch.int32)

    def rotate(x: Tensor) -> Tensor:
        shape = (positions.numel(), *x.shape[1:])
        x, out = by_head(x, shape, spaced=True), empty(shape)
        rotation = (positions, table, interleaved)
        launch("rope", out, x, *x.stride()[:2], *rotation, *shape, table.shape[1])
        return out

    return rotate(q), rotate(k)


def activation(x: Tensor, kind: str, gated: bool) -> Tensor:
    width = x.shape[-1] // 2 if gated else x.shape[-1]
    out = empty((*x.shape[:-1], width))
    launch("activation", out, dense(x), ACTIVATIONS[kind], gated, out.numel() // width, width)
    return out
