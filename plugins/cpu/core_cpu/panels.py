"""Repacks weights into the panels of csrc/panels.h."""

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


@dataclass(frozen=True)
class PanelWeight(Weight):
    """A weight whose data and scales have been repacked into panels."""

    layout: Tensor = field(kw_only=True)
    """The fields of the native `WeightLayout`."""

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor]:
        return self.data, self.scales, self.layout


def repack(weight: Weight) -> PanelWeight:
    """Multiplies and embeddings both read this layout, so a tied head needs no second copy."""
    packing, data, scales = weight.packing, weight.data, weight.scales
    element, mantissa, (height, group) = abi.element_of(packing), 0, packing.block
    if missing := -data.shape[1] % (abi.CHUNK * packing.bits // 8 // data.itemsize):
        data = pad(data, (0, missing))
    if scales is not None:
        mantissa = packing.minifloat.mantissa
        if element == abi.CODES:
            nibbles = packing.bits == 4 and native().LANES == _AVX2_LANES
            data = data.contiguous().view(torch.int16 if nibbles else torch.int32)
        if element != abi.CODES or packing.scale != "e8m0":
            scales = weight.scale_values() * (1 if element == abi.CODES else abi.FLOAT8_LOAD_SCALE)
        if height > 1:
            scales = scales.repeat_interleave(height, dim=0)[: len(data)]
        scales = _transposed(scales, weight.stack)

    group_shift = group.bit_length() - 1 if group else _WHOLE_ROW
    byte_scales = scales is not None and scales.dtype == torch.uint8
    shape = (weight.outputs, weight.inputs)
    layout = torch.tensor([element, packing.bits, mantissa, group_shift, byte_scales, *shape])
    data = _transposed(data, weight.stack)
    return PanelWeight(packing, *shape, data, scales, stack=weight.stack, layout=layout)


def _transposed(rows: Tensor, stack: int) -> Tensor:
    """Transpose `rows` into panels. Each matrix of the stack starts a new panel."""
    outputs, items = len(rows) // stack, rows.shape[1]
    padded = -(-outputs // native().PANEL) * native().PANEL
    packed = weight_arena.empty(stack * padded * items, rows.dtype)
    paired = rows.dtype == torch.bfloat16
    for to, matrix in zip(packed.chunk(stack), rows.contiguous().chunk(stack), strict=True):
        launch("repack", to, matrix, rows.itemsize, paired, outputs, items)
    return packed
