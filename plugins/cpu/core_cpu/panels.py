"""Repacks weights into the panels of csrc/panels.h and csrc/integers.h."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.weights import Weight
from core_cpu import abi
from core_cpu.launch import launch
from core_cpu.library import native
from core_cpu.memory import weight_arena

_WHOLE_ROW = 62  # a group shift that puts every input in group 0
_AVX2_LANES = 8
_E2M1_ZERO = 12  # what the native decoder adds to twice a value
_LINE = 64


@dataclass(frozen=True)
class PanelWeight(Weight):
    """A weight whose data and scales have been repacked into panels."""

    layout: Tensor = field(kw_only=True)
    """The fields of the native `WeightLayout`."""
    least_width: int = field(default=0, kw_only=True)
    """For permuted columns, how many inputs they reach."""

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.data, self.scales, self.layout

    def input_width(self, x: Tensor) -> int:
        """The width that `x` must have. A permuted shard has more columns than inputs."""
        return max(self.least_width, x.shape[-1]) if self.least_width else self.inputs


def repack(weight: Weight) -> PanelWeight:
    """Multiplies and embeddings both read this layout, so a tied head needs no second copy."""
    packing, scales = weight.packing, weight.scales
    element, mantissa, (height, group) = abi.element_of(packing), 0, packing.block
    if element == abi.INTEGERS:
        return repack_integers(weight)
    data = _in_whole_chunks(weight)
    if scales is not None:
        mantissa = packing.minifloat.mantissa
        if element == abi.CODES:
            nibbles = packing.bits == 4 and native().LANES == _AVX2_LANES
            data = data.contiguous().view(torch.int16 if nibbles else torch.int32)
        factor = 1 if element == abi.CODES else abi.FLOAT8_LOAD_SCALE
        exponent = factor.bit_length() - 1
        if packing.scale == "e8m0" and group and int(scales.max()) + exponent < 255:
            scales = scales + exponent
        else:
            scales = weight.scale_values() * factor
        if height > 1:
            scales = scales.repeat_interleave(height, dim=0)[: len(data)]
        scales = _transposed(scales, weight.stack)

    group_shift = group.bit_length() - 1 if group else _WHOLE_ROW
    byte_scales = scales is not None and scales.dtype == torch.uint8
    shape = (weight.outputs, weight.inputs)
    layout = torch.tensor([element, packing.bits, mantissa, group_shift, byte_scales, *shape])
    data = _transposed(data, weight.stack)
    return PanelWeight(packing, *shape, data, scales, stack=weight.stack, layout=layout)


def repack_integers(weight: Weight) -> PanelWeight:
    """The layout that the int8 kernels read. The fp32 kernels and embeddings read it too."""
    packing, stack, rows = weight.packing, weight.stack, _in_whole_chunks(weight).contiguous()
    data = weight_arena.empty(_panel_bytes(rows, stack), torch.uint8)
    units = rows.shape[1] * 8 // packing.bits // abi.UNIT
    for to, matrix in zip(data.chunk(stack), rows.chunk(stack), strict=True):
        launch("repack_integers", to, matrix, packing.bits, weight.outputs, units)

    scales, order_start, arrays = _scale_arrays(weight)
    e2m1, shape = not packing.integer, (weight.outputs, weight.inputs)
    zero = _E2M1_ZERO if e2m1 else -int(packing.element_type.values[0])
    common = (abi.INTEGERS, packing.bits, 0, _WHOLE_ROW, False, *shape)
    layout = torch.tensor([*common, zero, e2m1, order_start, *arrays])
    reach = 0 if weight.order is None else int(weight.order.max()) + 1
    return PanelWeight(packing, *shape, data, scales, stack=stack, layout=layout, least_width=reach)


def _scale_arrays(weight: Weight) -> tuple[Tensor, int, list[int]]:
    """One buffer with the weight's order, scales and offsets, each in its stored type. Also returns
    where the order starts, and the fields of the four native `ScaleArray`s."""
    packing, (height, group) = weight.packing, weight.packing.block
    scales, offsets = (
        each if each is None or height == 1 else each.repeat_interleave(height, dim=0)
        for each in (weight.scales, weight.offsets)
    )
    arrays = [
        (scales, packing.scale, group),
        (weight.outer_scales, packing.outer, packing.outer_group),
        (offsets, "uint8" if packing.offset == "zero_point" else packing.scale, group),
        (weight.outer_offsets, packing.outer, packing.outer_group),
    ]
    order = torch.empty(0, dtype=torch.int32) if weight.order is None else weight.order.flatten()
    size, fields, placed = order.nbytes, [], []
    for tensor, kind, inputs in arrays:
        size += -size % _LINE
        if tensor is None:
            fields += [abi.SCALE_TYPES[None], 1 << _WHOLE_ROW, 1, size]
            continue
        fields += [abi.SCALE_TYPES[kind], inputs or 1 << _WHOLE_ROW, tensor.shape[1], size]
        placed.append((size, tensor[: len(weight.data)]))
        size += _panel_bytes(placed[-1][1], weight.stack)

    buffer = weight_arena.empty(size, torch.uint8)
    buffer[: order.nbytes].view(torch.int32).copy_(order)
    for start, tensor in placed:
        _transpose(buffer[start : start + _panel_bytes(tensor, weight.stack)], tensor, weight.stack)
    return buffer, -1 if weight.order is None else 0, fields


def _in_whole_chunks(weight: Weight) -> Tensor:
    data = weight.data
    missing = -data.shape[1] % (abi.CHUNK * weight.packing.bits // 8 // data.itemsize)
    return pad(data, (0, missing)) if missing else data


def _panel_bytes(rows: Tensor, stack: int) -> int:
    """The size of `rows` in panels. Each matrix of the stack starts a new panel."""
    panels: int = -(-len(rows) // stack // native().PANEL)
    return stack * panels * int(native().PANEL) * rows.shape[1] * rows.itemsize


def _transposed(rows: Tensor, stack: int) -> Tensor:
    packed = weight_arena.empty(_panel_bytes(rows, stack) // rows.itemsize, rows.dtype)
    _transpose(packed, rows, stack, paired=rows.dtype == torch.bfloat16)
    return packed


def _transpose(packed: Tensor, rows: Tensor, stack: int, paired: bool = False) -> None:
    for to, matrix in zip(packed.chunk(stack), rows.contiguous().chunk(stack), strict=True):
        launch("repack", to, matrix, rows.itemsize, paired, *matrix.shape)
