"""Quantises the input of a matrix multiply, for formats that quantise activations."""

from torch import Tensor, nn

from core import ops
from core.layers.layer import Context
from core.weights import Activations, Quantized
from core.weights.matrix import Matrix


class InputQuantizer:
    """The quantisation that one weight needs of its input.

    Results are kept in the model's `QuantizedInputs`, so a tensor that several projections read is
    quantised once, and not at all if a fused norm has already done it.
    """

    scale = 1.0
    """The scale of a static scheme, which is set when the weight loads."""

    def __init__(self, context: Context, width: int, scheme: Activations) -> None:
        self.width, self.scheme = width, scheme
        self._site = context.site(ops.quantize, ops.QuantizeSpec(context.dtype, width, scheme))
        self._results = context.quantized_inputs

    @classmethod
    def of(cls, matrix: Matrix, context: Context) -> "InputQuantizer | None":
        """Return None for a matrix that takes its input unquantised."""
        scheme = matrix.packing.activations
        return cls(context, matrix.inputs, scheme) if scheme else None

    def __call__(self, x: Tensor) -> Quantized:
        quantized = self._results.get(x, self.scheme, self.scale)
        if quantized is None:
            quantized = self._site.run(x.reshape(-1, self.width), self.scheme, self.scale)
            self.remember(x, quantized)
        return quantized

    def remember(self, x: Tensor, quantized: Quantized) -> None:
        self._results.put(x, self.scheme, self.scale, quantized)


def find_quantizer(module: nn.Module | None, width: int) -> InputQuantizer | None:
    """Return the first quantiser for inputs of that width within a planned module."""
    layers = module.modules() if module else ()
    found = (getattr(layer, "input_quantizer", None) for layer in layers)
    return next((q for q in found if isinstance(q, InputQuantizer) and q.width == width), None)
