"""aiter's matmul for block-scaled fp8."""

import torch
from aiter import gemm_a8w8_blockscale
from torch import Tensor

from core.weights import Quantized, Weight


def linear(x: Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    fp8 = getattr(torch, f"float8_{weight.packing.element}")
    codes = (x.codes.view(fp8), weight.data.view(fp8))
    out = gemm_a8w8_blockscale(*codes, x.scales, weight.scales, dtype=x.dtype)
    return out if bias is None else out + bias
