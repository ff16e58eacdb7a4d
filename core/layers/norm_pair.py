"""Two small norms in one launch."""

from torch import Tensor, nn

from core import ops
from core.layers.layer import Context, Layer
from core.layers.rowwise import RMSNorm


class NormPair(Layer):
    """Two sibling norms that run together, such as those of the queries and the keys.

    It must be built after them. Two plain `RMSNorm`s take one launch where a kernel has that.
    """

    late = True

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self._norms = (first, second)  # in a tuple, so that they are not submodules
        self._fusion: ops.Site | None = None

    def plan(self, context: Context, name: str) -> None:
        first, second = self._norms
        if type(first) is not RMSNorm or type(second) is not RMSNorm or second._quantizer:
            return
        plain = not any(norm.has_bias or norm.heads for norm in (first, second))
        if plain and (first.eps, first.fp32_weight) == (second.eps, second.fp32_weight):
            self._plain, self._quantizer = (first, second), first._quantizer
            scheme = first._quantizer.scheme if first._quantizer else None
            fields = (context.dtype, first.width, second.width, first.fp32_weight, scheme)
            self._fusion = context.site(ops.rms_norm_pair, ops.NormPairSpec(*fields))

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first norm of x, and the second of y."""
        if not (self._fusion and self._fusion.fused):
            return self._norms[0](x)[0], self._norms[1](y)[0]
        (first, second), quantizer = self._plain, self._quantizer
        quantization = (quantizer.scheme, quantizer.scale) if quantizer else (None, 1.0)
        weights = (first.weight, second.weight)
        x, y, quantized = self._fusion.run(x, y, weights, first.eps, *quantization)
        if quantizer:
            quantizer.remember(x, quantized)
        return x, y
