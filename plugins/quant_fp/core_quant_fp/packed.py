"""The `core_packed` format, which stores a `Weight`'s tensors as they are.

`core quantize` writes it for packings that no other engine's safetensors layout can hold.
"""

import math

import msgspec
import torch
from msgspec import Struct

from core.errors import StartupError
from core.weights import (
    Checkpoint,
    Integer,
    Minifloat,
    ModuleRules,
    Packing,
    Part,
    Unquantized,
    Weight,
    WeightFormat,
    Window,
)
from core_quant_fp.schemes import Config, unsupported

VERSION = 1
SUFFIXES = {
    "data": "weight_packed",
    "scales": "weight_scale",
    "offsets": "weight_offset",
    "outer_scales": "weight_outer_scale",
    "outer_offsets": "weight_outer_offset",
}
"""The name, within a module, of each of a `Weight`'s tensors."""


class Group(Struct):
    """An entry of the config's `groups`: the modules that share a packing."""

    packing: Packing
    modules: list[str]


class PackedCheckpoint(WeightFormat):
    """The format of a checkpoint whose `quant_method` is `core_packed`."""

    quantized = True

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.checkpoint, self._plain = checkpoint, Unquantized(checkpoint)
        groups = _parse(config)
        self._rules = ModuleRules([(each.modules, each.packing) for each in groups], None)
        self.granule = math.lcm(self.granule, *(each.packing.block[1] or 1 for each in groups))

    def plan(self, part: Part) -> Packing:
        if not (packing := self._rules.scheme(self.checkpoint, part)):
            return self._plain.plan(part)
        with torch.device("meta"):
            expected = Weight.empty(packing, part.outputs, part.inputs).tensors()
        for field, like in expected.items():
            name = f"{part.module}.{SUFFIXES[field]}"
            dtype = self.checkpoint.expect(name, tuple(like.shape))
            if dtype != like.dtype and not self.checkpoint.synthetic:
                raise StartupError(
                    f"{name} is stored as {dtype}, but {packing} implies {like.dtype}. Use the "
                    "checkpoint's own config.json."
                )
        return packing

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if not packing.scale:
            return self._plain.read(part, packing, window)
        weight, start = Weight.empty(packing, *window.shape), window.columns.start
        for field, tensor in weight.tensors().items():
            group = packing.outer_group if field.startswith("outer") else packing.block[1]
            column = start * packing.bits // 8 if field == "data" else group and start // group
            name = f"{part.module}.{SUFFIXES[field]}"
            self.checkpoint.read_into(tensor, name, window.rows.start, column)
        return weight


def _parse(config: Config) -> list[Group]:
    if config.get("format_version") != VERSION:
        raise StartupError(
            f"This checkpoint is in version {config.get('format_version')} of the core_packed "
            f"format, and this core-llm-quant-fp reads version {VERSION}. Upgrade it."
        )
    try:
        groups = msgspec.convert(config.get("groups"), list[Group])
    except msgspec.ValidationError as error:
        raise StartupError(
            f"The quantization_config's groups are not as `core quantize` writes them ({error}). "
            "Use the checkpoint's own config.json."
        ) from None
    for packing in (each.packing for each in groups):
        (height, group), outer = packing.block, packing.outer_group
        known = packing.scale and (
            Integer.named(packing.element) or Minifloat.named(packing.element)
        )
        nested = not outer or (packing.outer and outer >= group > 0 and outer % group == 0)
        if not known or not nested or height != 1 or group < 0 or packing.permuted:
            unsupported("its weights", packing)
    return groups
