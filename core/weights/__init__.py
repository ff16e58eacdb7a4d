"""Weight matrices: how they are described to kernels, and how they come from a checkpoint."""

from core.weights.checkpoint import Checkpoint
from core.weights.formats import Part, Unquantized, WeightFormat, Window
from core.weights.integer import Integer
from core.weights.matrix import Capabilities
from core.weights.minifloat import Minifloat, pack_bits, unpack_bits
from core.weights.packing import Activations, Packing, Quantized, Weight
from core.weights.rules import ModuleRules
from core.weights.scaling import quantize

__all__ = [
    "Activations",
    "Capabilities",
    "Checkpoint",
    "Integer",
    "Minifloat",
    "ModuleRules",
    "Packing",
    "Part",
    "Quantized",
    "Unquantized",
    "Weight",
    "WeightFormat",
    "Window",
    "pack_bits",
    "quantize",
    "unpack_bits",
]
