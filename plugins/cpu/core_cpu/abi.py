"""The constants of csrc/kernels.h, and the weight formats that the kernels can read."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from core.weights import Packing

ELEMENTS = {"float32": 0, "float16": 1, "bfloat16": 2, "float8_e4m3fn": 3}
CODES, INTEGERS = 4, 5
SCALE_TYPES = {
    name: number
    for number, name in enumerate(
        (None, "float32", "float16", "bfloat16", "e8m0", "e4m3fn", "int8", "uint8")
    )
}
ACTIVATIONS = {
    kind: number
    for number, kind in enumerate(
        ("silu", "gelu_tanh", "gelu", "relu", "relu2", "sigmoid", "identity")
    )
}

CHUNK, UNIT = 32, 16
STATE_BLOCK = 32
FLOAT8_LOAD_SCALE = 256
"""Native code loads an fp8 value divided by this, so its scale is multiplied by it."""


def fits_integer_panels(packing: "Packing") -> bool:
    """Whether the layout of csrc/integers.h can hold the packing."""
    if not (packing.integer or packing.element == "e2m1") or packing.activations:
        return False
    return packing.block[1] % UNIT == 0


def element_of(packing: "Packing") -> int | None:
    """The `Element` that the fp32 kernels read the packing as, or None if they cannot read it."""
    if not packing.scale:
        return ELEMENTS.get(packing.element)
    group = packing.block[1]
    newer = packing.integer or packing.offset or packing.outer or packing.permuted
    if newer or packing.activations or group % CHUNK or group & (group - 1):
        return INTEGERS if fits_integer_panels(packing) else None
    if packing.element in ("e4m3", "e4m3fn"):  # they differ only in whether the top code is NaN
        return ELEMENTS["float8_e4m3fn"]
    return CODES if packing.bits in (*range(2, 8), 12) and not packing.minifloat.suffix else None
