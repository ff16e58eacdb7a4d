"""Fuses a layer's parts into the one weight that a kernel reads, in its device's encoding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from msgspec import structs

from core.weights.formats import Part, WeightFormat, Window
from core.weights.minifloat import pack_bits, unpack_bits
from core.weights.packing import Packing, Weight

AllReduceMax = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Capabilities:
    """The quantised formats that a platform's hardware supports."""

    fp8: str = "e4m3fn"
    """Its fp8 encoding, for weights, activations and the cache: `e4m3fn` or `e4m3fnuz`."""
    activations: frozenset[str] = frozenset()
    """The elements that its matrix units multiply. A format's activations are quantised if both
    they and its weights are among these; otherwise it is weight-only."""

    def element(self, name: str) -> str:
        return self.fp8 if name == "e4m3fn" else name


@dataclass(frozen=True)
class Matrix:
    """The plan of one weight: the parts that it fuses, and its packing on the device."""

    parts: tuple[tuple[Part, Packing], ...]
    """Each part, with its packing in the checkpoint."""
    packing: Packing

    @property
    def outputs(self) -> int:
        return sum(part.rows.width for part, _ in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0][0].columns.width

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes(self.outputs, self.inputs)

    def load(self, format: WeightFormat, widest: AllReduceMax, stack: int = 1) -> Weight:
        """Read and fuse the parts. Only one of them is in memory at a time, besides the result."""
        (first, packing), shape = self.parts[0], (self.outputs // stack, self.inputs)
        if (packing, (first.outputs, first.inputs)) == (self.packing, shape) and (
            len(self.parts) == 1 and Window.of(first).shape == shape
        ):
            return format.read(first, packing, Window.of(first))

        fused = Weight.empty(self.packing, *shape, stack)
        if any(Window.of(part).shape != (part.rows.width, self.inputs) for part, _ in self.parts):
            fused.data.zero_()
            if fused.scales is not None:
                fused.scales.fill_(127 if self.packing.scale == "e8m0" else 1)
        row, input_scales = 0, []
        for part, packing in self.parts:
            wanted = Window(
                part.rows.span, part.columns.span, widest if part.columns.grid else None
            )
            window = wanted.aligned(part, packing)
            weight = format.read(part, packing, window)
            if (packing.element, self.packing.element) == ("e4m3fn", "e4m3fnuz"):
                weight = to_fnuz(weight)
            if all(wanted.shape):
                _copy_into(fused, row, weight, *wanted.within(window))
            input_scales.append(weight.input_scale)
            row += part.rows.width
        return replace(fused, input_scale=max(input_scales))


def _copy_into(fused: Weight, row: int, weight: Weight, rows: slice, columns: slice) -> None:
    """Copy codes and scales as they are. The blocks of `fused` divide those of `weight`."""
    count, bits = rows.stop - rows.start, weight.packing.bits
    if fused.scales is None or weight.scales is None:
        data = weight.data[rows, columns]
    else:
        if columns.start or columns.stop < weight.inputs:
            data = pack_bits(unpack_bits(weight.data[rows], bits, weight.inputs)[:, columns], bits)
        else:
            data = weight.data[rows]
        (height, width), (old_height, old_width) = fused.packing.block, weight.packing.block
        tops = torch.arange(0, count, height)
        scales = weight.scales[(rows.start + tops) // old_height]
        if width:
            scales = scales[:, torch.arange(columns.start, columns.stop, width) // old_width]
        fused.scales[(row + tops) // height, : scales.shape[1]] = scales
    fused.data[row : row + count, : data.shape[1]] = data


def to_fnuz(weight: Weight) -> Weight:
    """Convert e4m3fn to e4m3fnuz, exactly.

    A code means half as much there, so the scales double. Negative zero would be NaN, so it
    becomes zero.
    """
    assert weight.scales is not None
    # An e8m0 scale is an exponent, so adding 1 doubles it. Its byte 255 is NaN.
    is_exponent = weight.packing.scale == "e8m0"
    doubled = weight.scales.clamp(max=253) + 1 if is_exponent else weight.scales * 2
    return replace(
        weight,
        packing=structs.replace(weight.packing, element="e4m3fnuz"),
        data=weight.data.where(weight.data != 0x80, 0),
        scales=doubled,
        input_scale=weight.input_scale * 2,
    )


def plan_matrices(
    parts: Sequence[Part], format: WeightFormat, dtype: str | None, capabilities: Capabilities
) -> list[Matrix]:
    """One matrix for each run of parts that are packed alike. `dtype` is for unquantised ones."""
    planned = [(part, format.plan(part)) for part in parts]
    matrices = []
    for quantized, group in groupby(planned, lambda item: item[1] if item[1].scale else None):
        run = tuple(group)
        if quantized is None:
            stored = {packing.element for _, packing in run}
            packing = Packing(dtype or (stored.pop() if len(stored) == 1 else "float32"))
        else:
            # A block may not straddle two parts, nor two of the stored blocks.
            height, width = quantized.block
            height = math.gcd(height, *(part.rows.width for part, _ in run[:-1]))
            height = math.gcd(height, *(part.rows.grid for part, _ in run))
            columns = run[0][0].columns
            if width and not columns.width <= math.gcd(width, columns.grid):  # else it is one block
                width = math.gcd(width, columns.grid)
            packing = _for_device(structs.replace(quantized, block=(height, width)), capabilities)
        matrices.append(Matrix(run, packing))
    return matrices


def _for_device(packing: Packing, capabilities: Capabilities) -> Packing:
    element, activations = capabilities.element(packing.element), packing.activations
    if activations:
        activations = structs.replace(
            activations, element=capabilities.element(activations.element)
        )
        if not {element, activations.element} <= capabilities.activations:
            activations = None
    return structs.replace(packing, element=element, activations=activations)
