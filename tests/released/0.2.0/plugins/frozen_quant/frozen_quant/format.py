"""Six-bit floats, with an fp32 scale for each 32 of a row.

A checkpoint holds a module's codes as `codes` and its scales as `scales`, in place of `weight`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from core.errors import StartupError
from core.settings import ModelSettings
from core.weights import (
    Checkpoint,
    Packing,
    Part,
    Unquantized,
    Weight,
    WeightFormat,
    Window,
    quantize,
)

GROUP = 32
PACKING = Packing("e3m2", "float32", block=(1, GROUP))


class Reader(WeightFormat):
    """The reader of a checkpoint that is stored in this format."""

    quantized = True
    granule = GROUP

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
        """`config` is the `quantization_config` of config.json."""
        self.checkpoint, self.plain = checkpoint, Unquantized(checkpoint)

    def plan(self, part: Part) -> Packing:
        if self.checkpoint.synthetic:  # --load-format dummy and `core plan` have no tensors
            return PACKING if part.role == "linear" else self.plain.plan(part)
        codes, shape = f"{part.module}.codes", (part.outputs, part.inputs)
        if codes not in self.checkpoint:
            return self.plain.plan(part)
        if (dtype := self.checkpoint.expect(codes, PACKING.data_shape(*shape))) != torch.uint8:
            raise StartupError(f"{codes} is {dtype}, and not bytes. Convert the model again.")
        self.checkpoint.expect(f"{part.module}.scales", PACKING.scale_shape(*shape))
        return PACKING

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if not packing.scale:
            return self.plain.read(part, packing, window)
        weight = Weight.empty(packing, *window.shape)
        assert weight.scales is not None
        row, column = window.rows.start, window.columns.start  # where this rank's share begins
        byte = column * packing.bits // 8
        self.checkpoint.read_into(weight.data, f"{part.module}.codes", row, byte)
        self.checkpoint.read_into(weight.scales, f"{part.module}.scales", row, column // GROUP)
        return weight


class Quantizer(WeightFormat):
    """The format for -q, which rounds each matrix of `source` as it is loaded."""

    granule = GROUP

    def __init__(self, source: WeightFormat, settings: ModelSettings) -> None:
        self.checkpoint, self.source = source.checkpoint, source
        self.roles = ("linear", "head") if settings.quantize_head else ("linear",)

    def plan(self, part: Part) -> Packing:
        stored = self.source.plan(part)
        if stored.scale and stored != PACKING:
            raise StartupError(f"{part.module} is already {stored}. Drop -q.")
        return PACKING if part.role in self.roles else stored

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        stored = self.source.plan(part)
        weight = self.source.read(part, stored, window)
        if packing == stored:
            return weight
        try:
            return quantize(weight.data, packing, window.widest)
        except ValueError as error:
            raise StartupError(f"Cannot quantise {part.tensor}: {error}.") from None
