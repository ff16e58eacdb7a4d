"""The two halves of the norm over all heads. In each, a program has one token's q or its k."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.ops import QKNormSpec
from core_triton.kernels.launch import ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.numerics import narrow


@triton.jit
def _load_row(
    x: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * stride + column
    return tl.load(x + at, column < WIDTH, 0.0).to(tl.float32)


@kernel
def sum_squares(
    sums: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_stride: tl.int64,
    k_stride: tl.int64,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        row = _load_row(q, q_stride, Q_WIDTH, COLUMNS)
    else:
        row = _load_row(k, k_stride, K_WIDTH, COLUMNS)
    tl.store(sums + 2 * tl.program_id(0) + tl.program_id(1), tl.sum(row * row, 0))


@triton.jit
def _normalize_row(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    mean_square: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    row = _load_row(x, stride, WIDTH, COLUMNS) * tl.rsqrt(mean_square)
    row *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    tl.store(out + at, narrow(row, out.dtype.element_ty), column < WIDTH)


@kernel
def normalize_by_sums(
    q_out: tl.tensor,
    k_out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    q_stride: tl.int64,
    k_stride: tl.int64,
    q_count: tl.float32,
    k_count: tl.float32,
    eps: tl.float32,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    total = tl.load(sums + 2 * tl.program_id(0) + tl.program_id(1))
    if tl.program_id(1) == 0:
        _normalize_row(q_out, q, q_stride, weights, total / q_count + eps, Q_WIDTH, COLUMNS)
    else:
        k_weights = weights + Q_WIDTH
        _normalize_row(k_out, k, k_stride, k_weights, total / k_count + eps, K_WIDTH, COLUMNS)


def _constants(q: Tensor, k: Tensor) -> dict[str, int]:
    columns = ceil_pow2(max(q.shape[1], k.shape[1]), 2)
    return {"Q_WIDTH": q.shape[1], "K_WIDTH": k.shape[1], "COLUMNS": columns, "num_warps": 4}


def square_sums(q: Tensor, k: Tensor) -> Tensor:
    q, k, sums = unit_stride(q), unit_stride(k), q.new_empty(len(q), 2, dtype=torch.float32)
    launch(sum_squares, (len(q), 2), sums, q, k, q.stride(0), k.stride(0), **_constants(q, k))
    return sums


def qk_norm(
    q: Tensor, k: Tensor, sums: Tensor, weights: Tensor, eps: float, spec: QKNormSpec
) -> tuple[Tensor, Tensor]:
    q, k, outs = unit_stride(q), unit_stride(k), (q.new_empty(q.shape), k.new_empty(k.shape))
    launch(
        normalize_by_sums,
        (len(q), 2),
        *(*outs, q, k, sums.contiguous(), weights, q.stride(0), k.stride(0)),
        *map(float, (*spec.counts, eps)),
        **_constants(q, k),
    )
    return outs
