"""How a quantization_config says that a module is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from core.errors import StartupError
from core.weights import Activations, ModuleRules, Packing

Config = Mapping[str, Any]

NVFP4 = Packing("e2m1", "e4m3fn", (1, 16), outer="float32")
"""It is weight-only. Each row has its matrix's global scale, so fused parts keep their own."""
MXFP8 = Packing("e4m3fn", "e8m0", (1, 32))
MXFP8_INPUTS = Activations("e4m3fn", 32, "e8m0")
STATIC_INPUTS = Activations("e4m3fn", scale="static")


@dataclass(frozen=True)
class Scheme:
    """A module's packing, and the shape in which its scales are stored."""

    packing: Packing
    per: Literal["tensor", "channel"] | None = None
    """For scales that span whole rows, which kind the config promises. None allows both."""


Rules = ModuleRules[Scheme]

INTEGERS = Scheme(Packing("int8", "float32"))
"""Any of compressed-tensors' integer schemes. If installed, core-llm-quant-int reads them."""


def unsupported(where: str, found: object) -> NoReturn:
    raise StartupError(
        f"The checkpoint's quantization_config has {found} for {where}, which Core cannot read. "
        "Use another quantisation of the model, or the full-precision one with -q."
    )


def excluded(config: Config, *keys: str) -> tuple[list[str], None]:
    """The rule that keeps the modules listed under those keys in full precision."""
    return [str(name) for key in keys for name in config.get(key) or ()], None
