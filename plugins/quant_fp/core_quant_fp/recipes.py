"""What each `-q` name means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from core.errors import StartupError
from core.settings import ModelSettings
from core.weights import Activations, Packing, Part
from core_quant_fp.schemes import NVFP4
from core_quant_fp.settings import FormatSettings

FP8 = Packing("e4m3fn", "float32", activations=Activations("e4m3fn"))
MXFP4 = Packing("e2m1", "e8m0", (1, 32))
# Matrix units for MXFP4 take no 16-bit input. Eight bits lose far less than four would.
_MXFP4_AT_LOAD = replace(MXFP4, activations=Activations("e4m3fn", 32, "e8m0"))
INT8 = Packing("int8", "float16", (1, 32))
_INT4 = Packing("uint4", "int8", (1, 32), offset="additive", outer="float16", outer_group=512)

# The last names of the matrices whose errors cost most, in the families' own spellings.
_VALUES = ("v_proj", "wkv", "kv_a_proj_with_mqa", "kv_b_proj")
_DOWN = ("down_proj", "w2", "c_proj")


@dataclass(frozen=True)
class Recipe:
    """The packing that -q gives each matrix."""

    general: Packing
    head: Packing
    wider: Mapping[str, Packing] = field(default_factory=dict)
    """The exceptions, by the last name of a module."""

    def packing(self, part: Part) -> Packing:
        if part.role in ("head", "embedding"):
            return self.head
        return self.wider.get(part.module.rpartition(".")[2], self.general)

    @property
    def granule(self) -> int:
        return math.lcm(*(each.block[1] or 1 for each in (self.general, *self.wider.values())))


_RECIPES = {
    "fp8": Recipe(FP8, FP8),
    "mxfp4": Recipe(_MXFP4_AT_LOAD, INT8),
    "nvfp4": Recipe(NVFP4, INT8),
    "int8": Recipe(INT8, INT8),
    "int4": Recipe(
        _INT4,
        replace(_INT4, element="uint6"),
        dict.fromkeys(_VALUES, replace(_INT4, element="uint5"))
        | dict.fromkeys(_DOWN, replace(_INT4, element="uint5", block=(1, 64))),
    ),
}
_EXPONENT_BITS = {2: 1, 3: 2, 4: 2, 5: 2, 6: 2, 7: 3}  # Aphrodite's defaults
_DEEPSPEED = {4: ("e2m1", 32), 6: ("e3m2", 128), 8: ("e4m3", 128), 12: ("e7m4", 128)}


def recipe(settings: ModelSettings) -> Recipe:
    """The recipe that -q and its options ask for."""
    name, options = settings.quantization or "", FormatSettings.of(settings)
    if options.quant_exp_bits and name in (*_RECIPES, "deepspeedfp"):
        raise StartupError(f"--quant-exp-bits is for -q fp2 to fp7, not for -q {name}. Drop it.")
    if options.deepspeed_fp_bits and name != "deepspeedfp":
        raise StartupError(
            f"--deepspeed-fp-bits is for -q deepspeedfp, not for -q {name}. Drop it."
        )

    if name == "deepspeedfp":
        if options.deepspeed_fp_bits not in _DEEPSPEED:
            raise StartupError("-q deepspeedfp needs --deepspeed-fp-bits 4, 6, 8 or 12.")
        element, group = _DEEPSPEED[options.deepspeed_fp_bits]
        return _uniform(Packing(element, "float32", (1, group)))
    if name in _RECIPES:
        return _RECIPES[name]
    bits = int(name.removeprefix("fp"))
    exponent, most = options.quant_exp_bits or _EXPONENT_BITS[bits], min(5, bits - 1)
    if exponent > most:
        raise StartupError(f"-q {name} takes --quant-exp-bits from 1 to {most}, not {exponent}.")
    return _uniform(Packing(f"e{exponent}m{bits - 1 - exponent}", "float16"))


def _uniform(packing: Packing) -> Recipe:
    """One packing for the head too, which is all that the `core_fp` layout can hold."""
    return Recipe(packing, packing)
