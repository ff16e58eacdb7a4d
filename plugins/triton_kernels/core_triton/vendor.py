"""Ops that run on the vendor's libraries through torch: matmuls and collectives."""

import torch
from torch import Tensor
from torch.nn import functional

from core.parallel import Group
from core.weights import Quantized, Weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.data, bias)


def linear_fp32(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out = torch.mm(x, weight.data.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def scaled_linear(x: Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    """fp8 with a scale for each row of both operands, or for each block of 128."""
    assert weight.scales is not None
    fp8 = getattr(torch, f"float8_{weight.packing.element}")
    codes, scales, matrix = x.codes, x.scales, weight.data.view(fp8).T
    if not weight.packing.block[1]:
        operands = (codes.view(fp8), matrix, scales, weight.scales.view(1, -1))
        return torch._scaled_mm(*operands, bias=bias, out_dtype=x.dtype)

    if padding := -len(codes) % 4:  # cuBLASLt takes block scales only for a multiple of 4 rows
        codes, scales = (functional.pad(each, (0, 0, 0, padding)) for each in (codes, scales))
    kinds = functional.ScalingType
    out = functional.scaled_mm(
        *(codes.view(fp8), matrix),
        *(scales.T.contiguous().T, kinds.BlockWise1x128, weight.scales.T, kinds.BlockWise128x128),
        output_dtype=x.dtype,
    )[: len(x.codes)]
    return out if bias is None else out.add_(bias)


def head_linear(x: Tensor, weight: Weight) -> Tensor:
    out = x.new_empty(len(x), weight.stack, weight.outputs)
    matrices = weight.data.view(weight.stack, weight.outputs, weight.inputs)
    torch.bmm(x.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out


def embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    return functional.embedding(ids, weight.data)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """`wait` makes the current stream wait for the collective. It does not block the host."""
    x = x.contiguous()
    if not x.is_meta:
        group.backend.allreduce([x]).wait()
    return x


def all_gather(x: Tensor, group: Group) -> Tensor:
    out = x.new_empty(group.size, *x.shape)
    if not x.is_meta:
        group.backend._allgather_base(out.flatten(0, 1), x.contiguous()).wait()
    return out


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    out = x.new_empty(len(x) // group.size, *x.shape[1:])
    if not x.is_meta:
        group.backend._reduce_scatter_base(out, x.contiguous()).wait()
    return out
