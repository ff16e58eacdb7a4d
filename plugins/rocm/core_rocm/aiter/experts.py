"""aiter's fused mixture of experts."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from aiter import ActivationType, QuantType
from aiter.fused_moe import fused_moe
from aiter.ops.shuffle import shuffle_weight
from torch import Tensor

from core.weights import Quantized, Weight


def shuffle(weight: Weight) -> Weight:
    """Repack to [experts, outputs, inputs], in the order that aiter's kernels read."""
    element, scales = weight.packing.element, weight.scales
    data = weight.data.view(weight.stack, weight.outputs, -1)
    if element == "e2m1":
        from aiter.utility.fp4_utils import e8m0_shuffle

        data, scales = data.view(torch.float4_e2m1fn_x2), e8m0_shuffle(scales)
    elif scales is not None:
        data = data.view(getattr(torch, f"float8_{element}"))
        scales = scales.view(weight.stack, -1, scales.shape[1])
    return replace(weight, data=shuffle_weight(data, layout=(16, 16)), scales=scales)


def experts(
    x: Tensor,
    quantized: Quantized | None,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    kind: str,
    mask: Tensor | None = None,
) -> Tensor:
    """aiter quantises x itself."""
    scheme = "No" if not quantized else "per_1x32" if quantized.packing.bits == 4 else "per_1x128"
    out = fused_moe(
        *(x.contiguous(), gate_up.data, down.data, weights, ids),
        expert_mask=mask,
        activation=ActivationType.Silu,
        quant_type=getattr(QuantType, scheme),
        w1_scale=gate_up.scales,
        w2_scale=down.scales,
    )
    return out if shared is None else out + shared


@cache
def _local_mask(experts: int, device: torch.device) -> Tensor:
    return (torch.arange(experts + 1, device=device) < experts).int()


def partial_experts(x: Tensor, quantized: Quantized | None, gate_up: Weight, *rest: Any) -> Tensor:
    """For expert parallelism. One id stands for every other rank's expert, and aiter's mask makes
    it skip those choices."""
    mask = _local_mask(gate_up.stack, x.device)
    return experts(x, quantized, gate_up, *rest, mask=mask)  # type: ignore[misc]
