"""Joins a layer's parts into the weight that one kernel call reads, in the form its device
needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from msgspec import structs

from core.weights.formats import Part, WeightFormat
from core.weights.packing import Packing, Weight


@dataclass(frozen=True)
class Capabilities:
    """What a platform makes of quantised weights."""

    fp8: str = "e4m3fn"
    """Its fp8 encoding, for weights, activations and the cache: `e4m3fn` or `e4m3fnuz`."""
    activations: frozenset[str] = frozenset()
    """The elements that it quantises activations to. For any other, a format is weight-only."""

    def element(self, name: str) -> str:
        return self.fp8 if name == "e4m3fn" else name


@dataclass(frozen=True)
class Matrix:
    parts: tuple[tuple[Part, Packing], ...]
    """Each with the packing that its format gives."""
    packing: Packing

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part, _ in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0][0].inputs

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes(self.outputs, self.inputs)

    def load(self, format: WeightFormat, stack: int = 1) -> Weight:
        """One part is in memory at a time, beside the result."""
        if len(self.parts) == 1 and self.parts[0][1] == self.packing:
            return format.read(*self.parts[0])
        whole = Weight.empty(self.packing, self.outputs // stack, self.inputs, stack)
        height, row, input_scales = self.packing.block[0], 0, []
        for part, packing in self.parts:
            weight = format.read(part, packing)
            if (packing.element, self.packing.element) == ("e4m3fn", "e4m3fnuz"):
                weight = to_fnuz(weight)
            whole.data[row : row + part.outputs] = weight.data
            if whole.scales is not None and weight.scales is not None:
                tops = torch.arange(0, part.outputs, height)  # each part keeps its own scales
                whole.scales[(row + tops) // height] = weight.scales[tops // packing.block[0]]
            input_scales.append(weight.input_scale)
            row += part.outputs
        return replace(whole, input_scale=max(input_scales))


def to_fnuz(weight: Weight) -> Weight:
    """The same bytes mean half as much in e4m3fnuz, whose NaN is e4m3fn's negative zero."""
    assert weight.scales is not None
    return replace(
        weight,
        packing=structs.replace(weight.packing, element="e4m3fnuz"),
        data=weight.data.where(weight.data != 0x80, 0),
        scales=weight.scales * 2,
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
            # A block may not straddle two parts.
            height = math.gcd(quantized.block[0], *(part.outputs for part, _ in run[:-1]))
            packing = _adapted(
                structs.replace(quantized, block=(height, quantized.block[1])), capabilities
            )
        matrices.append(Matrix(run, packing))
    return matrices


def _adapted(packing: Packing, capabilities: Capabilities) -> Packing:
    activations = None
    if (wanted := packing.activations) and capabilities.element(
        wanted.element
    ) in capabilities.activations:
        activations = structs.replace(wanted, element=capabilities.element(wanted.element))
    return structs.replace(
        packing, element=capabilities.element(packing.element), activations=activations
    )
