"""From full precision to codes and scales."""

import math

import torch
from torch import Tensor

from core.weights.minifloat import Minifloat, pack_bits
from core.weights.packing import Packing, ScaleType, Weight, scale_values

_PIECE = 1 << 18  # elements at a time, so that the temporaries stay in the processor's cache


def _peaks(values: Tensor, group: int) -> Tensor:
    """The largest magnitude in each group along the rows, of which the last may be short."""
    group = group or values.shape[1]
    padded = torch.nn.functional.pad(values.abs(), (0, -values.shape[1] % group))
    return padded.unflatten(1, (-1, group)).amax(-1)


def _spread(scales: Tensor, group: int, width: int) -> Tensor:
    return scales[..., None].expand(-1, -1, group).flatten(1)[:, :width] if group else scales


def _scales(peaks: Tensor, element: Minifloat, kind: ScaleType) -> Tensor:
    """Scales that bring each peak to the top of the element's range. None is zero."""
    if kind == "e8m0":
        # The peak's exponent once it is rounded to the element's precision: the "even" rule of
        # Quark and compressed-tensors, which clips less than the OCP's floor does.
        rounded = (peaks.view(torch.int32) + (1 << (22 - element.mantissa))) >> 23
        return (rounded - math.floor(math.log2(element.maximum))).clamp(1, 254).to(torch.uint8)
    exact = peaks.clamp(min=1e-12) / element.maximum
    if kind == "float32":
        return exact
    # fp16's subnormals are coarse, and rounding down to one would clip the peak.
    grid = 2.0**-24
    return (
        torch.where(exact < 2.0**-14, (exact / grid).ceil() * grid, exact).clamp(max=65504).half()
    )


def quantize(values: Tensor, packing: Packing) -> Weight:
    """A matrix of finite values, rounded to a packing whose blocks are one row high."""
    outputs, inputs = values.shape
    weight = Weight.empty(packing, outputs, inputs)
    element, (height, group) = packing.minifloat, packing.block
    if not packing.scale or weight.scales is None or height != 1:
        raise TypeError(f"cannot quantise to {packing}")
    step = max(1, _PIECE // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        piece = values[rows].float()
        peaks = _peaks(piece, group)
        if not peaks.isfinite().all():
            raise ValueError("it holds NaN or infinity")
        weight.scales[rows] = scales = _scales(peaks, element, packing.scale)
        codes = element.encode(piece / _spread(scale_values(scales), group, inputs))
        weight.data[rows] = pack_bits(codes, element.bits)
    return weight


def round_activations(x: Tensor, weight: Weight) -> Tensor:
    """`x` as a kernel that quantises its input sees it."""
    if (scheme := weight.packing.activations) is None:
        return x
    element, values = Packing(scheme.element).minifloat, x.reshape(-1, x.shape[-1]).float()
    peaks = _peaks(values, scheme.group)
    if scheme.scale == "static":
        scales = torch.full_like(peaks, weight.input_scale)
    elif scheme.scale == "e8m0":
        scales = scale_values(_scales(peaks, element, "e8m0"))
    else:
        scales = peaks.clamp(min=1e-4) / element.maximum
        scales = scales.log2().ceil().exp2() if scheme.scale == "power_of_two" else scales
    scales = _spread(scales, scheme.group, x.shape[-1])
    return (element.decode(element.encode(values / scales)) * scales).to(x.dtype).view(x.shape)
