"""Rounds a matrix with searched scales, using nothing but the weights themselves.

A scale taken from a group's largest value is rarely the best one. Here each group tries a few, and
keeps the one with the least weighted squared error.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.weights import Integer, Minifloat, Packing, Weight, pack_bits

_CHUNK = 1 << 17  # elements at a time, so that the temporaries stay in the processor's cache
_TINY = 1e-30

_RANGES = ((-0.2, -0.2), (0.4, -0.1), (-0.1, 0.4), (0.3, 0.3))
"""For codes with an offset: how many steps each candidate cuts off a group's bottom and top."""
_INTEGER_FACTORS = (1, 1.01, 1.02)
_E2M1_FACTORS = (1, 0.91, 1.09, 1.36, 1.5)
"""For symmetric codes: what each candidate multiplies the maximum's scale by. At 1.5 the peak is
e2m1's 4, which avoids its wide gap from 4 to 6."""


def is_searched(packing: Packing) -> bool:
    """Whether this module rounds to the packing. The others take their scale from the maximum:
    a search gains nothing for fp8 and MXFP4, and fpX is defined that way."""
    return packing.integer or bool(packing.outer)


def column_importance(rows: Tensor) -> Tensor:
    """Guess how much an error costs in each column, from some of a matrix's rows.

    The cost is the size of the column's input, which only calibration data could measure. But a few
    inputs of a trained model are huge, and their columns stand out: they are either far larger
    than the others or, where the layer has learnt to ignore that input, far smaller.
    """
    energy = rows.float().square().mean(0)
    relative = (energy / energy.median().clamp(min=_TINY)).clamp(1 / 32, 32).square()
    return (relative + 1 / relative).nan_to_num(1)


def round_matrix(values: Tensor, packing: Packing, importance: Tensor, peak: float = 0) -> Weight:
    """Round whole groups of a matrix. No group depends on another row.

    `importance` is for each column. `peak` is for a packing with one outer scale for the whole
    matrix: it is at least the matrix's largest magnitude.
    """
    outputs, inputs = values.shape
    weight, group = Weight.empty(packing, outputs, inputs), packing.block[1]
    if not values.numel():
        return weight
    padding = -inputs % group
    columns = pad(importance, (0, padding)).view(-1, group).T[:, None]  # [group, 1, groups]
    step = max(1, _CHUNK // inputs)
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        piece = values[rows].float()
        piece = pad(piece, (0, padding), mode="replicate") if padding else piece
        groups = piece.unflatten(1, (-1, group))
        piece = groups.permute(2, 0, 1).contiguous()  # so that a group's sum adds whole vectors
        size = piece.abs()
        if not (typical := size.mean(0)).isfinite().all():
            raise ValueError("it holds NaN or infinity")
        # Large weights count for more. Else the search clips them, which biases every output.
        costs = size.add_(typical.clamp_(min=_TINY)).mul_(columns)
        costs /= costs.sum(0)
        if packing.offset:
            scales, offsets, fields = _with_offsets(piece, costs, packing)
            groups = groups - offsets[..., None]
        else:
            scales, fields = _with_scales(piece, costs, packing, peak)
        codes = packing.element_type.encode(groups / scales[..., None]).to(torch.uint8)
        fields["data"] = pack_bits(codes.flatten(1)[:, :inputs], packing.bits)
        for name, tensor in weight.tensors().items():
            tensor[rows] = fields[name]
    return weight


def _with_scales(
    values: Tensor, costs: Tensor, packing: Packing, peak: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each group's scale for symmetric codes, and the tensors that hold it."""
    element, sizes = packing.element_type, values.abs()
    nearest, limits = _rounder(element), torch.finfo(packing.scale_dtype)
    outer = torch.ones(1)
    if packing.outer:  # a power of two, whose reciprocal is exact
        outer = (outer * max(peak, _TINY) / (element.maximum * limits.max)).log2().ceil().exp2()
    least = limits.tiny * limits.eps  # the smallest subnormal
    largest = sizes.amax(0) / (element.maximum * outer)

    best, lowest = largest, torch.full_like(largest, torch.inf)
    for factor in _INTEGER_FACTORS if packing.integer else _E2M1_FACTORS:
        scales = (largest * factor).clamp_(least, limits.max).to(packing.scale_dtype).float()
        scaled = sizes / (scales * outer)
        error = nearest(scaled).sub_(scaled).square_().mul_(costs).sum(0) * (scales / largest) ** 2
        better = ~(error >= lowest)  # also where a group of zeros has made it NaN
        best, lowest = scales.where(better, best), error.where(better, lowest)
    fields = {"scales": best.to(packing.scale_dtype), "outer_scales": outer}
    return best * outer, fields


def _rounder(element: Minifloat | Integer) -> Callable[[Tensor], Tensor]:
    """A function from magnitudes to the nearest elements. It is quicker than encoding them."""
    if isinstance(element, Integer):
        return lambda sizes: sizes.round().clamp_(max=element.maximum)

    def nearest(sizes: Tensor) -> Tensor:
        # Adding a float whose last place is one step of the grid rounds to that grid.
        sizes = sizes.clamp(max=element.maximum)
        binades = sizes.clamp(min=2.0 ** (1 - element.bias)).view(torch.int32) & 0x7F800000
        rounder = binades.view(torch.float32).mul_(2.0 ** (23 - element.mantissa))
        return sizes.add_(rounder).sub_(rounder)

    return nearest


def _with_offsets(
    values: Tensor, costs: Tensor, packing: Packing
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Each group's scale and offset for unsigned codes, and the two levels that hold them.

    Each candidate range gives codes, and least squares then gives their best scale and offset.
    """
    top, low = packing.element_type.maximum, values.amin(0)
    step = ((values.amax(0) - low) / top).clamp_(min=_TINY)
    steps = (values - low).div_(step)  # from 0 to `top`
    mean = (costs * steps).sum(0)
    centred = steps - mean
    variance = (costs * centred).mul_(centred).sum(0)

    candidates = []
    for bottom_cut, top_cut in _RANGES:
        stretch = top / (top - bottom_cut - top_cut)
        exact = torch.add(torch.tensor(-bottom_cut * stretch), steps, alpha=stretch)
        # The sums are of rounding errors and not of codes, which would cancel in fp32.
        errors = exact.round().clamp_(0, top).sub_(exact)
        weighted = costs * errors
        bias, cross = weighted.sum(0), (weighted * centred).sum(0)
        noise = weighted.mul_(errors).sum(0) - bias**2
        spread = (stretch**2 * variance + 2 * stretch * cross + noise).clamp_(min=_TINY)
        remaining = (variance * noise - cross**2) / spread
        slope, mean_code = (
            (stretch * variance + cross) / spread,
            (mean - bottom_cut) * stretch + bias,
        )
        candidates.append(torch.stack([remaining, slope, mean_code]))
    best = candidates[0]
    for each in candidates[1:]:
        best = each.where(each[0] < best[0], best)
    _, slope, mean_code = best

    per_outer = packing.outer_group // packing.block[1]
    scales, outer_scales, scale = _in_two_levels(slope * step, per_outer, lowest=1)
    wanted = low + mean * step - scale * mean_code  # fitted to the scale as it is stored
    offsets, outer_offsets, offset = _in_two_levels(wanted, per_outer, lowest=-127)
    fields = {"scales": scales, "outer_scales": outer_scales}
    fields |= {"offsets": offsets, "outer_offsets": outer_offsets}
    return scale, offset, fields


def _in_two_levels(values: Tensor, per_outer: int, lowest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Values [rows, groups] as int8 ones times fp16 outer ones. Also returns their products."""
    groups = values.shape[1]
    peaks = pad(values.abs(), (0, -groups % per_outer)).unflatten(1, (-1, per_outer)).amax(-1)
    outer = (peaks / 127 + 2.0**-24).clamp_(max=65504).half()  # never rounded down to a subnormal
    factors = outer.float().repeat_interleave(per_outer, dim=1)[:, :groups]
    inner = (values / factors).round_().clamp_(lowest, 127)
    return inner.to(torch.int8), outer, inner * factors
