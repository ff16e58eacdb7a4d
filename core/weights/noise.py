"""Cheap random tensors, for dummy weights and kernel trials."""

import math

import torch

from core.weights.minifloat import pack_bits
from core.weights.packing import Packing, Weight

_POOL = 1 << 18


def fill_normal(out: torch.Tensor, std: float, generator: torch.Generator) -> torch.Tensor:
    """Fill a contiguous tensor with normal noise.

    Drawing billions of values takes minutes, so a large tensor is cut from one pool of them,
    at random offsets.
    """
    pieces = out.view(-1).split(_POOL)
    size = len(pieces[0])
    pool = (torch.randn(2 * size, generator=generator) * std).to(out.device, out.dtype)
    offsets = torch.randint(size + 1, (len(pieces),), generator=generator).tolist()
    for piece, offset in zip(pieces, offsets, strict=True):
        piece.copy_(pool[offset : offset + len(piece)])
    return out


def random_weight(
    packing: Packing,
    outputs: int,
    inputs: int,
    std: float,
    generator: torch.Generator,
    stack: int = 1,
) -> Weight:
    """A finite weight with about that standard deviation. Codes are drawn without a full copy."""
    weight = Weight.empty(packing, outputs, inputs, stack)
    if weight.scales is None:
        fill_normal(weight.data, std, generator)
        return weight
    element = packing.minifloat
    spread = element.maximum / 3
    distinct = min(len(weight.data), 61)
    codes = element.encode(torch.randn(distinct, inputs, generator=generator) * spread)
    rows = torch.randint(distinct, (len(weight.data),), generator=generator)
    torch.index_select(pack_bits(codes, element.bits), 0, rows, out=weight.data)
    if packing.scale == "e8m0":
        middle = 127 + round(math.log2(std / spread))
        weight.scales.copy_(_tiled(weight.scales, generator) * 3 + (middle - 1))
    else:
        weight.scales.copy_((_tiled(weight.scales, generator) + 0.5) * (std / spread))
    return weight


def _tiled(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Uniform in [0, 1), from a few distinct rows."""
    pool = torch.rand(67, like.shape[1], generator=generator)
    return pool[torch.randint(67, (len(like),), generator=generator)]
