"""Cheap random tensors, for dummy weights and kernel trials."""

import math

import torch

from core.weights.minifloat import pack_bits
from core.weights.packing import Packing, Weight

_POOL = 1 << 18
_INNER_SCALE = 32  # under an outer scale, a size that int8 and e4m3 both resolve well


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
    element = packing.element_type
    # An unsigned type's codes lie around its middle, which its offsets take away again.
    middle = element.maximum / 2 if element.values.min() == 0 else 0
    spread = (element.maximum - middle) / 3
    distinct = min(len(weight.data), 61)
    codes = element.encode(torch.randn(distinct, inputs, generator=generator) * spread + middle)
    rows = torch.randint(distinct, (len(weight.data),), generator=generator)
    torch.index_select(pack_bits(codes, element.bits), 0, rows, out=weight.data)

    def around(tensor: torch.Tensor | None, value: float) -> None:
        if tensor is not None:
            tensor.copy_((_tiled(tensor, generator) + 0.5) * value)

    step = std / spread
    inner = _INNER_SCALE if packing.outer else step
    if packing.scale == "e8m0":
        weight.scales.copy_(_tiled(weight.scales, generator) * 3 + (126 + round(math.log2(inner))))
    else:
        around(weight.scales, inner)
    around(weight.outer_scales, step / inner)
    around(weight.outer_offsets, -middle * step / inner)
    if packing.offset == "zero_point":
        around(weight.offsets, middle + 0.5)
    else:
        around(weight.offsets, inner if packing.outer else -(middle or 1) * step)
    for order in () if weight.order is None else weight.order:
        order.copy_(torch.randperm(inputs, generator=generator))
    return weight


def _tiled(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Uniform in [0, 1), from a few distinct rows."""
    pool = torch.rand(67, like.shape[1], generator=generator)
    return pool[torch.randint(67, (len(like),), generator=generator)]
