"""An activation, its gate, and quantising: any or all of them in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from core.weights import Activations, Quantized
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, packed
from core_triton.kernels.numerics import narrow
from core_triton.kernels.rounding import allocate, scheme_of, store_rounded


@triton.jit
def _activated(
    at: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    x = tl.load(at, mask, 0.0).to(tl.float32)
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    else:
        tl.static_assert(KIND == "none")
    if GATED:
        x *= tl.load(at + WIDTH, mask, 0.0).to(tl.float32)
    return narrow(x, at.dtype.element_ty)


@kernel
def activate(
    out: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    static: tl.float32,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    SCHEME: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    live, lane = row < count, tl.arange(0, COLUMNS)[None, :]
    source = x + row * stride + lane

    peaks = tl.full((ROWS, 1), 0, tl.float32)
    if WHOLE_ROWS:  # a row's scale needs all of it, so it is computed twice
        for start in range(0, WIDTH, COLUMNS):
            seen = _activated(source + start, live & (start + lane < WIDTH), WIDTH, KIND, GATED)
            peaks = tl.maximum(peaks, tl.max(tl.abs(seen.to(tl.float32)), 1, keep_dims=True))

    for block in range(tl.program_id(1), (WIDTH + COLUMNS - 1) // COLUMNS, tl.num_programs(1)):
        first = block * COLUMNS
        mask = live & (first + lane < WIDTH)
        values = _activated(source + first, mask, WIDTH, KIND, GATED)
        if SCHEME is None:
            tl.store(out + row * WIDTH + first + lane, values, mask)
        else:
            wide = values.to(tl.float32)
            store_rounded(out, scales, wide, row, live, first, peaks, static, WIDTH, SCHEME)


def _activate(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    kind: str,
    gated: bool,
    scheme: Activations | None = None,
    static: float = 1.0,
) -> None:
    x, width = packed(x), x.shape[1] // (1 + gated)
    whole_rows = bool(scheme and not scheme.group and scheme.scale != "static")
    columns = min(ceil_pow2(width, 2), 4096 if whole_rows else 1024)
    columns = max(columns, scheme.group if scheme else 0)
    rows = max(1, 2048 // columns)
    launch(
        activate,
        (cdiv(len(x), rows), 1 if whole_rows else cdiv(width, columns)),
        *(*outputs, x, len(x), x.stride(0), float(static)),
        WIDTH=width,
        KIND=kind,
        GATED=gated,
        SCHEME=scheme and scheme_of(scheme),
        WHOLE_ROWS=whole_rows,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8 if columns > 2048 else 4,
    )


def activation(x: Tensor, kind: str, gated: bool) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // (1 + gated))
    _activate((out, None), x.reshape(-1, x.shape[-1]), kind, gated)
    return out


def activation_quantize(
    x: Tensor, kind: str, gated: bool, scheme: Activations, scale: float
) -> Quantized:
    out = allocate(x, len(x), x.shape[1] // (1 + gated), scheme)
    _activate((out.codes, out.scales), x, kind, gated, scheme, scale)
    return out


def quantize(x: Tensor, scheme: Activations, scale: float) -> Quantized:
    return activation_quantize(x, "none", False, scheme, scale)
