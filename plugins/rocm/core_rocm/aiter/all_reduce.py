"""aiter's custom all-reduce, fused with the residual add, the norm and fp8 quantisation.

Inputs are copied into a buffer that the ranks have mapped once, so a captured step needs no
addresses of its own registered.
"""

from functools import cache
from typing import Any

import torch
from aiter.dist.device_communicators.custom_all_reduce import CustomAllreduce
from torch import Tensor

from core.parallel import Group
from core.weights import Activations, Quantized
from core_rocm.limits import ALL_REDUCE_BYTES, ONE_STAGE_BYTES
from core_triton import vendor
from core_triton.kernels.activations import quantize
from core_triton.peers import NormResults, add_and_normalize, registered_group

# The widths and the size at which aiter itself fuses quantisation by token.
_TOKEN_WIDTHS, _TOKEN_BYTES = (512, 1024, 2048, 4096, 6144, 7168), 4 << 20
_WIDEST_QUANTIZED = 8192  # a row has one block of 1,024 threads, each with 16 bytes


@cache
def _communicator(group: Group, device: torch.device) -> Any:
    communicator = CustomAllreduce(registered_group(group), device, max_size=ALL_REDUCE_BYTES)
    if communicator.disabled:
        raise RuntimeError("aiter has disabled its custom all-reduce for these ranks")
    return communicator


def _fused_group(x: Tensor, scheme: Activations | None) -> int | None:
    """The scheme's group size, 0 for a whole token, or None if aiter cannot quantise x so."""
    if not scheme or scheme.scale != "dynamic" or not scheme.element.startswith("e4m3"):
        return None
    width = x.shape[1]
    if not scheme.group:
        return 0 if width in _TOKEN_WIDTHS and x.nbytes <= _TOKEN_BYTES else None
    return 128 if scheme.group == 128 and width % 128 == 0 and width <= _WIDEST_QUANTIZED else None


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: Group,
    scheme: Activations | None,
    scale: float,
) -> NormResults:
    x, communicator = x.contiguous(), _communicator(group, x.device)
    if x.nbytes > ALL_REDUCE_BYTES or not communicator.should_custom_ar(x):
        return add_and_normalize(vendor.all_reduce(x, group), residual, weight, eps, scheme, scale)

    inputs, one_stage = (x, residual.contiguous(), weight, eps), x.nbytes <= ONE_STAGE_BYTES
    if (size := _fused_group(x, scheme)) is None:
        out, total = communicator.custom_fused_ar_rms(*inputs, one_stage)
        return out, total, quantize(out, scheme, scale) if scheme else None
    if size:
        results = communicator.custom_fused_ar_rms_per_group_quant(
            *inputs, size, one_stage, emit_bf16=True
        )
    else:
        results = communicator.custom_fused_ar_rms_quant(*inputs, one_stage, emit_bf16=True)
    assert scheme
    codes, total, scales, out = results
    return (
        out,
        total,
        Quantized(codes.view(torch.uint8), scales, scheme.packing, x.shape[1], x.dtype),
    )
