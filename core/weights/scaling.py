"""Quantises full-precision values to codes and scales."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from core.weights.minifloat import Minifloat, pack_bits
from core.weights.packing import Activations, Packing, Quantized, ScaleType, Weight, scale_values

_CHUNK = 1 << 18  # elements at a time, so that the temporaries stay in the processor's cache


def _amax(values: Tensor, group: int) -> Tensor:
    """The largest magnitude in each group along the rows, of which the last may be short."""
    group = group or values.shape[1]
    padded = torch.nn.functional.pad(values.abs(), (0, -values.shape[1] % group))
    return padded.unflatten(1, (-1, group)).amax(-1)


def _broadcast(scales: Tensor, group: int, width: int) -> Tensor:
    return scales[..., None].expand(-1, -1, group).flatten(1)[:, :width] if group else scales


def _scales(amax: Tensor, element: Minifloat, kind: ScaleType) -> Tensor:
    """Nonzero scales that map each group's largest magnitude to the top of the element's range."""
    if kind == "e8m0":
        # The peak's exponent once it is rounded to the element's precision: the "even" rule of
        # Quark and compressed-tensors, which clips less than the OCP's floor does.
        rounded = (amax.view(torch.int32) + (1 << (22 - element.mantissa))) >> 23
        return (rounded - math.floor(math.log2(element.maximum))).clamp(1, 254).to(torch.uint8)
    exact = amax.clamp(min=1e-12) / element.maximum
    if kind == "float32":
        return exact
    # fp16's subnormals are coarse, and rounding down to one would clip the peak.
    grid = 2.0**-24
    return (
        torch.where(exact < 2.0**-14, (exact / grid).ceil() * grid, exact).clamp(max=65504).half()
    )


def quantize(
    values: Tensor, packing: Packing, widest: Callable[[Tensor], Tensor] | None = None
) -> Weight:
    """A matrix of finite values, rounded to a packing whose blocks are one row high.

    If other ranks hold the rest of each row, `widest` takes a maximum across the ranks.
    """
    outputs, inputs = values.shape
    weight = Weight.empty(packing, outputs, inputs)
    element, (height, group) = packing.minifloat, packing.block
    if not packing.scale or weight.scales is None or height != 1:
        raise TypeError(f"cannot quantise to {packing}")
    step = max(1, _CHUNK // max(inputs, 1))
    pieces = [slice(start, start + step) for start in range(0, outputs if inputs else 0, step)]
    amax = torch.zeros(weight.scales.shape)
    for rows in pieces:
        amax[rows] = _amax(values[rows], group)
    if widest and not group:
        amax = widest(amax)
    if not amax.isfinite().all():
        raise ValueError("it holds NaN or infinity")
    weight.scales.copy_(_scales(amax, element, packing.scale))
    for rows in pieces:
        scales = _broadcast(scale_values(weight.scales[rows]), group, inputs)
        weight.data[rows] = pack_bits(element.encode(values[rows].float() / scales), element.bits)
    return weight


def quantize_activations(x: Tensor, scheme: Activations, static_scale: float) -> Quantized:
    packing, values = scheme.packing, x.float()
    element, amax = packing.element_type, _amax(values, scheme.group)
    if scheme.scale == "static":
        scales = torch.full_like(amax, static_scale)
    elif scheme.scale == "e8m0" and element.bits < 8:
        scales = _scales(amax, packing.minifloat, "e8m0")
    else:
        # By a tensor, since on a GPU torch would multiply by a number's inexact reciprocal.
        scales = amax.clamp(min=1e-4) / torch.full_like(amax, element.maximum)
        if scheme.scale != "dynamic":  # up to a power of two, so that nothing is clipped
            exponents = (scales.view(torch.int32) + (1 << 23) - 1) >> 23
            stored = exponents.to(torch.uint8)
            scales = stored if scheme.scale == "e8m0" else scale_values(stored)
    codes = element.encode(values / _broadcast(scale_values(scales), scheme.group, x.shape[1]))
    return Quantized(pack_bits(codes, element.bits), scales, packing, x.shape[1], x.dtype)
