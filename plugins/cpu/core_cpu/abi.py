"""The constants of csrc/kernels.h, and the weight formats that the kernels can read."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from core.weights import Packing

ELEMENTS = {"float32": 0, "float16": 1, "bfloat16": 2, "float8_e4m3fn": 3}
CODES = 4
ACTIVATIONS = {
    kind: number
    for number, kind in enumerate(
        ("silu", "gelu_tanh", "gelu", "relu", "relu2", "sigmoid", "identity")
    )
}

CHUNK = 32
STATE_BLOCK = 32
FLOAT8_LOAD_SCALE = 256
"""Native code loads an fp8 value divided by this, so its scale is multiplied by it."""


def element_of(packing: "Packing") -> int | None:
    """The packing's `Element` number, or None if the kernels cannot read it."""
    if not packing.scale:
        return ELEMENTS.get(packing.element)
    group = packing.block[1]
    if packing.activations or group % CHUNK or group & (group - 1):
        return None
    if packing.element in ("e4m3", "e4m3fn"):  # they differ only in whether the top code is NaN
        return ELEMENTS["float8_e4m3fn"]
    return CODES if packing.bits in (*range(2, 8), 12) and not packing.minifloat.suffix else None
