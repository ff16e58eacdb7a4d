"""Norms, rotary embeddings, activations and gates."""

from functools import partial

import torch
from torch import Tensor

from core.attention import GatedNormSpec
from core.ops import QKNormSpec, Swiglu
from core_cpu.abi import ACTIVATIONS
from core_cpu.launch import as_heads, as_rows, contiguous, empty, launch


def _norm(
    subtract_mean: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    shape, width = x.shape, weight.shape[-1]
    if residual is not None and residual.shape != shape:
        return _norm(subtract_mean, x + residual, None, weight, bias, eps)
    if x.dim() == 3:
        heads, rows = shape[1], as_heads(x, (*shape[: 3 - weight.dim()], *weight.shape))
    else:
        heads, rows = 1, as_rows(x, weight.numel())
    out, total = empty(shape), x if residual is None else empty(shape)
    launch(
        "norm",
        *(out, total, rows, rows.stride(0), None if residual is None else contiguous(residual)),
        *(weight, bias, width if weight.dim() == 2 else 0, eps, subtract_mean),
        *(rows.shape[0], heads, width),
    )
    return out, total


rms_norm = partial(_norm, False)
layer_norm = partial(_norm, True)


def square_sums(q: Tensor, k: Tensor) -> Tensor:
    out = empty((len(q), 2))
    for index, x in enumerate((q, k)):
        rows = as_rows(x, x.shape[1])
        launch("sum_squares", out[:, index], rows, rows.stride(0), *rows.shape)
    return out


def qk_norm(
    q: Tensor, k: Tensor, sums: Tensor, weights: Tensor, eps: float, spec: QKNormSpec
) -> tuple[Tensor, Tensor]:
    sums, outs = contiguous(sums, width=2), []
    for index, (x, weight) in enumerate(zip((q, k), weights.split(spec.widths), strict=True)):
        rows, out = as_rows(x, len(weight)), empty(x.shape)
        inputs = (rows, rows.stride(0), sums[:, index], weight)
        launch("norm_by_sums", out, *inputs, float(spec.counts[index]), eps, *rows.shape)
        outs.append(out)
    return outs[0], outs[1]


def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    positions = contiguous(positions, torch.int32)

    def rotate(x: Tensor) -> Tensor:
        shape = (positions.numel(), *x.shape[1:])
        x, out = as_heads(x, shape, strided_heads=True), empty(shape)
        rotation = (positions, table, interleaved)
        launch("rope", out, x, *x.stride()[:2], *rotation, *shape, table.shape[1])
        return out

    return rotate(q), rotate(k)


def activation(x: Tensor, kind: str, gated: bool, swiglu: Swiglu | None = None) -> Tensor:
    width = x.shape[-1] // 2 if gated else x.shape[-1]
    out = empty((*x.shape[:-1], width))
    shape = (out.numel() // width, width)
    if swiglu:
        launch("swiglu", out, contiguous(x), swiglu.limit, swiglu.alpha, swiglu.offset, *shape)
    else:
        launch("activation", out, contiguous(x), ACTIVATIONS[kind], gated, *shape)
    return out


def gated_mul(x: Tensor, gate: Tensor, kind: str) -> Tensor:
    width, broadcast = x.shape[-1], gate.shape[-1] == 1
    rows, out = as_rows(x, width), empty(x.shape)
    gates = as_rows(gate, 1 if broadcast else width).expand(rows.shape[0], -1)
    inputs = (rows, rows.stride(0), gates, gates.stride(0), broadcast)
    launch("gated_mul", out, *inputs, ACTIVATIONS[kind], *rows.shape)
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, out = as_rows(logits, logits.shape[-1]), empty(logits.shape)
    launch("soft_cap", out, rows, rows.stride(0), cap, *rows.shape)
    return out


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, spec: GatedNormSpec
) -> Tensor:
    width = spec.groups * spec.width
    x = as_rows(x, width)
    gate, out = as_rows(gate, width).view(x.shape), empty(x.shape)
    launch(
        "gated_rms_norm",
        *(out, x, x.stride(0), gate, gate.stride(0), contiguous(weight, width=width)),
        *(eps, spec.gate_first, x.shape[0], spec.groups, spec.width),
    )
    return out
