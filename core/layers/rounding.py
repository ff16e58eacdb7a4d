"""Quantising a multiply's input once, however many multiplies read it."""

from torch import Tensor, nn

from core import ops
from core.layers.layer import Context
from core.weights import Activations, Quantized
from core.weights.matrix import Matrix


class Rounding:
    """How one weight wants its input.

    The quantised form rides on the tensor that it was made from. So a norm can make it in passing,
    and a model still handles plain tensors, whatever the format and the platform.
    """

    scale = 1.0
    """For a static scheme. Set when the weight loads."""

    def __init__(self, context: Context, width: int, scheme: Activations) -> None:
        self.width, self.scheme = width, scheme
        self.site = context.site(ops.quantize, ops.QuantizeSpec(context.dtype, width, scheme))

    @classmethod
    def of(cls, matrix: Matrix, context: Context) -> "Rounding | None":
        scheme = matrix.packing.activations
        return cls(context, matrix.inputs, scheme) if scheme else None

    def __call__(self, x: Tensor) -> Quantized:
        key, rounded = getattr(x, "_rounded", (None, None))
        if rounded is None or key != self._key(x):
            rounded = self.site.run(x.reshape(-1, self.width), self.scheme, self.scale)
            self.attach(x, rounded)
        return rounded

    def attach(self, x: Tensor, rounded: Quantized) -> None:
        x._rounded = (self._key(x), rounded)  # type: ignore[attr-defined]

    def _key(self, x: Tensor) -> tuple[object, ...]:
        return self.scheme, self.scale, x._version  # which counts changes in place


def first_rounding(module: nn.Module | None, width: int) -> Rounding | None:
    """Of the first multiply within a planned module that quantises an input of that width."""
    found = (getattr(each, "rounding", None) for each in (module.modules() if module else ()))
    return next(
        (each for each in found if isinstance(each, Rounding) and each.width == width), None
    )
