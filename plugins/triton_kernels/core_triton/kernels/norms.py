"""The norms. One kernel adds the residual, normalises and quantises a row in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.attention import GatedNormSpec
from core.weights import Activations, Quantized
from core_triton import device
from core_triton.kernels.launch import aligned_rows, cdiv, ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.numerics import narrow, sigmoid
from core_triton.kernels.quantize import empty_quantized, scheme_of, store_quantized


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
    static_scale: tl.float32,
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
        absmax = tl.max(tl.abs(values), 1, keep_dims=True)
        rows = row.to(tl.int64)
        store_quantized(
            codes, scales, values, rows, row < count, 0, absmax, static_scale, WIDTH, SCHEME
        )


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    centred: bool = False,
    quantized: Quantized | None = None,
    scheme: Activations | None = None,
    static_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    rows = unit_stride(x if x.dim() == 3 else x.reshape(-1, 1, width))
    out = x.new_empty(x.shape)
    total = None if residual is None else torch.empty_like(out)
    count, heads = out.numel() // width, rows.shape[1]
    columns = ceil_pow2(width, max(2, scheme.group if scheme else 0))
    at_once = max(1, 2048 // columns)
    launch(
        normalize,
        (cdiv(count, at_once),),
        *(out, total, *(quantized[:2] if quantized else (None, None))),
        *(rows, None if residual is None else residual.contiguous(), weight, bias, count, heads),
        *(rows.stride(0), rows.stride(1) if heads > 1 else 0, float(eps), float(static_scale)),
        WIDTH=width,
        CENTRED=centred,
        PER_HEAD=weight.dim() == 2,
        SCHEME=scheme and scheme_of(scheme),
        ROWS=at_once,
        COLUMNS=columns,
        num_warps=_warps(columns),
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
    quantized = empty_quantized(x, x.numel() // x.shape[-1], x.shape[-1], scheme)
    plain = _normalize(
        x, residual, weight, None, eps, quantized=quantized, scheme=scheme, static_scale=scale
    )
    return *plain, quantized


@triton.jit
def _normalize_block(
    out: tl.tensor,
    source: tl.tuple,
    block: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store the RMS norm of one block of rows. Returns their values and their numbers."""
    x, weight, count, heads, token_stride, head_stride = source
    row = (block * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    at = row // heads * token_stride + row % heads * head_stride + column
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    values *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    result = narrow(values, out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, result, mask)
    return result.to(tl.float32), row


@kernel
def normalize_pair(
    x_out: tl.tensor,
    x: tl.tensor,
    x_weight: tl.tensor,
    x_count: tl.int32,
    x_heads: tl.int32,
    x_token: tl.int64,
    x_head: tl.int64,
    y_out: tl.tensor,
    y: tl.tensor,
    y_weight: tl.tensor,
    y_count: tl.int32,
    y_heads: tl.int32,
    y_token: tl.int64,
    y_head: tl.int64,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.float32,
    static_scale: tl.float32,
    SCHEME: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The blocks of x come first in the grid, and then y's."""
    block, x_blocks = tl.program_id(0), (x_count + ROWS - 1) // ROWS
    if block < x_blocks:
        first = (x, x_weight, x_count, x_heads, x_token, x_head)
        values, row = _normalize_block(x_out, first, block, eps, X_WIDTH, ROWS, COLUMNS)
        if SCHEME is not None:
            absmax, live = tl.max(tl.abs(values), 1, keep_dims=True), row < x_count
            store_quantized(
                codes, scales, values, row, live, 0, absmax, static_scale, X_WIDTH, SCHEME
            )
    else:
        second = (y, y_weight, y_count, y_heads, y_token, y_head)
        _normalize_block(y_out, second, block - x_blocks, eps, Y_WIDTH, ROWS, COLUMNS)


def rms_norm_pair(
    x: Tensor,
    y: Tensor,
    weights: tuple[Tensor, Tensor],
    eps: float,
    scheme: Activations | None,
    scale: float,
) -> tuple[Tensor, Tensor, Quantized | None]:
    x_width, y_width = x.shape[-1], y.shape[-1]
    columns = ceil_pow2(max(x_width, y_width), max(2, scheme.group if scheme else 0))
    at_once, outputs = max(1, 2048 // columns), (x.new_empty(x.shape), y.new_empty(y.shape))
    arguments: list[object] = []
    blocks = 0
    for out, source, weight in zip(outputs, (x, y), weights, strict=True):
        rows = unit_stride(source if source.dim() == 3 else source.reshape(-1, 1, len(weight)))
        count, heads = len(rows) * rows.shape[1], rows.shape[1]
        arguments += [out, rows, weight, count, heads, rows.stride(0), rows.stride(1) * (heads > 1)]
        blocks += cdiv(count, at_once)
    quantized = empty_quantized(x, x.numel() // x_width, x_width, scheme) if scheme else None
    launch(
        normalize_pair,
        (blocks,),
        *(*arguments, *(quantized[:2] if quantized else (None, None)), float(eps), float(scale)),
        SCHEME=scheme and scheme_of(scheme),
        X_WIDTH=x_width,
        Y_WIDTH=y_width,
        ROWS=at_once,
        COLUMNS=columns,
        num_warps=_warps(columns),
    )
    return *outputs, quantized


@kernel
def normalize_gated(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    count: tl.int32,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    eps: tl.float32,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one group of one token."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    token, channel = row // GROUPS, row % GROUPS * WIDTH + column
    values = tl.load(x + token * x_stride + channel, mask, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + channel, mask, 0.0).to(tl.float32)
    gates *= sigmoid(gates)
    if GATE_FIRST:
        values *= gates
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    values *= tl.load(weight + channel, mask, 0.0)
    if not GATE_FIRST:
        values *= gates
    tl.store(out + row * WIDTH + column, narrow(values, out.dtype.element_ty), mask)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, spec: GatedNormSpec
) -> Tensor:
    x, gate, out = aligned_rows(x), aligned_rows(gate), x.new_empty(x.shape)
    count, columns = len(x) * spec.groups, ceil_pow2(spec.width, 2)
    rows = max(1, 2048 // columns)
    launch(
        normalize_gated,
        (cdiv(count, rows),),
        *(out, x, gate, weight, count, x.stride(0), gate.stride(0), float(eps)),
        GROUPS=spec.groups,
        WIDTH=spec.width,
        GATE_FIRST=spec.gate_first,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=_warps(columns),
    )
    return out


def _warps(columns: int) -> int:
    return min(max(4, columns // (16 * device.current.gpu.wave)), 16)
