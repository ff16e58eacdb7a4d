"""One kernel for an activation, its gate and quantising the result, each of them optional."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from core.ops import Swiglu
from core.weights import Activations, Quantized
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.numerics import narrow, sigmoid
from core_triton.kernels.quantize import empty_quantized, scheme_of, store_quantized


@dataclass(frozen=True)
class _Function:
    """An activation function, as a compile-time constant. The last three fields are `Swiglu`'s."""

    kind: str
    gated: bool
    limit: float = 0.0
    alpha: float = 1.0
    offset: float = 0.0


@triton.jit
def apply_activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    elif KIND == "relu2":
        x *= tl.maximum(x, 0.0)
    elif KIND == "sigmoid":
        x = sigmoid(x)
    else:
        tl.static_assert(KIND == "identity")
    return x


@triton.jit
def _activated(at: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = F.kind
    x = tl.load(at, mask, 0.0).to(tl.float32)
    if KIND == "swiglu":
        gate, up = tl.minimum(x, F.limit), tl.load(at + WIDTH, mask, 0.0).to(tl.float32)
        up = tl.minimum(tl.maximum(up, -F.limit), F.limit) + F.offset
        x = gate * sigmoid(gate * F.alpha) * up
    else:
        x = apply_activation(x, KIND)
        if F.gated:
            x *= tl.load(at + WIDTH, mask, 0.0).to(tl.float32)
    return narrow(x, at.dtype.element_ty)


@kernel
def activate(
    out: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    static_scale: tl.float32,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
    SCHEME: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    live, lane = row < count, tl.arange(0, COLUMNS)[None, :]
    source = x + row * stride + lane

    absmax = tl.full((ROWS, 1), 0, tl.float32)
    if WHOLE_ROWS:  # a scale for a whole row takes a first pass to find the row's maximum
        for start in range(0, WIDTH, COLUMNS):
            seen = _activated(source + start, live & (start + lane < WIDTH), WIDTH, F)
            absmax = tl.maximum(absmax, tl.max(tl.abs(seen.to(tl.float32)), 1, keep_dims=True))

    for block in range(tl.program_id(1), (WIDTH + COLUMNS - 1) // COLUMNS, tl.num_programs(1)):
        first = block * COLUMNS
        mask = live & (first + lane < WIDTH)
        values = _activated(source + first, mask, WIDTH, F)
        if SCHEME is None:
            tl.store(out + row * WIDTH + first + lane, values, mask)
        else:
            wide = values.to(tl.float32)
            store_quantized(
                out, scales, wide, row, live, first, absmax, static_scale, WIDTH, SCHEME
            )


def _activate(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    kind: str,
    gated: bool,
    swiglu: Swiglu | None,
    scheme: Activations | None = None,
    static_scale: float = 1.0,
) -> None:
    x, width = unit_stride(x), x.shape[1] // (1 + gated)
    whole_rows = bool(scheme and not scheme.group and scheme.scale != "static")
    columns = min(ceil_pow2(width, 2), 4096 if whole_rows else 1024)
    columns = max(columns, scheme.group if scheme else 0)
    rows = max(1, 2048 // columns)
    function = _Function(kind, gated)
    if swiglu:
        function = _Function(
            "swiglu", gated, *map(float, (swiglu.limit, swiglu.alpha, swiglu.offset))
        )
    launch(
        activate,
        (cdiv(len(x), rows), 1 if whole_rows else cdiv(width, columns)),
        *(*outputs, x, len(x), x.stride(0), float(static_scale)),
        WIDTH=width,
        F=function,
        SCHEME=scheme and scheme_of(scheme),
        WHOLE_ROWS=whole_rows,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8 if columns > 2048 else 4,
    )


def activation(x: Tensor, kind: str, gated: bool, swiglu: Swiglu | None = None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // (1 + gated))
    _activate((out, None), x.reshape(-1, x.shape[-1]), kind, gated, swiglu)
    return out


def activation_quantize(
    x: Tensor,
    kind: str,
    gated: bool,
    scheme: Activations,
    scale: float,
    swiglu: Swiglu | None = None,
) -> Quantized:
    out = empty_quantized(x, len(x), x.shape[1] // (1 + gated), scheme)
    _activate((out.codes, out.scales), x, kind, gated, swiglu, scheme, scale)
    return out


def quantize(x: Tensor, scheme: Activations, scale: float) -> Quantized:
    return activation_quantize(x, "identity", False, scheme, scale)
