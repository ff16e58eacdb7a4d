"""What csrc/kernels.h defines, and which packings it can read."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from core.weights import Packing

ELEMENTS = {"float32": 0, "float16": 1, "bfloat16": 2, "float8_e4m3fn": 3}
CODES = 4
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "gelu": 2, "relu": 3}

CHUNK = 32
FLOAT8_UNIT = 256
"""Native code reads an fp8 value as this many times too small."""


def element_of(packing: "Packing") -> int | None:
    """None if the kernels cannot read the packing."""
    if not packing.scale:
        return ELEMENTS.get(packing.element)
    group = packing.block[1]
    if packing.activations or group % CHUNK or group & (group - 1):
        return None
    if packing.element in ("e4m3", "e4m3fn"):  # they differ only in whether the top code is NaN
        return ELEMENTS["float8_e4m3fn"]
    return CODES if packing.bits in (*range(2, 8), 12) and not packing.minifloat.suffix else None
