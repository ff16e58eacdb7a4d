"""aiter's matmul for block-scaled fp8 whose weight is shuffled at load, for the matrix units."""

from dataclasses import replace

import torch
from aiter import gemm_a8w8_blockscale_bpreshuffle
from aiter.ops.shuffle import shuffle_weight
from torch import Tensor

from core.weights import Quantized, Weight


def shuffle(weight: Weight) -> Weight:
    codes = weight.data.view(getattr(torch, f"float8_{weight.packing.element}"))
    return replace(weight, data=shuffle_weight(codes, layout=(16, 16)))


def linear(x: Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    # Its kernels read the input's scales by columns, whatever strides the tensor claims.
    scales = x.scales.T.contiguous().view(x.scales.shape)
    codes = (x.codes.view(weight.data.dtype), weight.data)
    out = gemm_a8w8_blockscale_bpreshuffle(*codes, scales, weight.scales, dtype=x.dtype)
    return out if bias is None else out + bias
