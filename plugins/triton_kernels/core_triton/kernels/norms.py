"""Add, normalise and quantise, with each row held in registers throughout."""

import torch
import triton.language as tl
from torch import Tensor

from core.weights import Activations, Quantized
from core_triton import device
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, packed
from core_triton.kernels.numerics import narrow
from core_triton.kernels.rounding import allocate, scheme_of, store_rounded


@kernel
def normalize(
    out: tl.tensor,
    total: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.int32,
    heads: tl.int32,
    token_stride: tl.int64,
    head_stride: tl.int64,
    eps: tl.float32,
    static: tl.float32,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    PER_HEAD: tl.constexpr,
    SCHEME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    head, at = row % heads, row.to(tl.int64) * WIDTH + column

    source = (row // heads).to(tl.int64) * token_stride + head * head_stride + column
    values = tl.load(x + source, mask, 0.0).to(tl.float32)
    if residual is not None:
        summed = narrow(values + tl.load(residual + at, mask, 0.0).to(tl.float32), dtype)
        tl.store(total + at, summed, mask)
        values = summed.to(tl.float32)
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    own = head * (WIDTH if PER_HEAD else 0) + column
    values *= tl.load(weight + own, mask, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + own, mask, 0.0).to(tl.float32)
    result = narrow(values, dtype)
    tl.store(out + at, result, mask)

    if SCHEME is not None:
        values = result.to(tl.float32)
        peaks = tl.max(tl.abs(values), 1, keep_dims=True)
        rows = row.to(tl.int64)
        store_rounded(codes, scales, values, rows, row < count, 0, peaks, static, WIDTH, SCHEME)


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    centred: bool = False,
    rounded: Quantized | None = None,
    scheme: Activations | None = None,
    static: float = 1.0,
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    rows = packed(x if x.dim() == 3 else x.reshape(-1, 1, width))
    out = x.new_empty(x.shape)
    total = None if residual is None else torch.empty_like(out)
    count, heads = out.numel() // width, rows.shape[1]
    columns = ceil_pow2(width, max(2, scheme.group if scheme else 0))
    at_once = max(1, 2048 // columns)
    launch(
        normalize,
        (cdiv(count, at_once),),
        *(out, total, *(rounded[:2] if rounded else (None, None))),
        *(rows, None if residual is None else residual.contiguous(), weight, bias, count, heads),
        *(rows.stride(0), rows.stride(1) if heads > 1 else 0, float(eps), float(static)),
        WIDTH=width,
        CENTRED=centred,
        PER_HEAD=weight.dim() == 2,
        SCHEME=scheme and scheme_of(scheme),
        ROWS=at_once,
        COLUMNS=columns,
        num_warps=min(max(4, columns // (16 * device.current.gpu.wave)), 16),
    )
    return out, x if total is None else total


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return _normalize(x, residual, weight, bias, eps)


def layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return _normalize(x, residual, weight, bias, eps, centred=True)


def rms_norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scheme: Activations,
    scale: float,
) -> tuple[Tensor, Tensor, Quantized]:
    rounded = allocate(x, x.numel() // x.shape[-1], x.shape[-1], scheme)
    plain = _normalize(x, residual, weight, None, eps, rounded=rounded, scheme=scheme, static=scale)
    return *plain, rounded
