"""The layer that stands between the sublayers of a model with several residual streams."""

import torch
from torch import Tensor, nn

from core import ops
from core.layers.input_quantizer import find_quantizer
from core.layers.layer import Context, Layer


class HyperConnection(Layer):
    """A manifold-constrained hyper-connection, with the RMS norm that follows it.

    As a norm takes the residual add of the sublayer before it, this takes that sublayer's mixing.
    Its tensors are NAME_fn, NAME_base and NAME_scale, where NAME is its own name.
    """

    late = True

    def __init__(
        self,
        width: int,
        streams: int,
        *,
        rounds: int,
        eps: float,
        norm: str,
        norm_eps: float,
        feeds: nn.Module | None = None,
    ) -> None:
        """`rounds` are Sinkhorn's, or 0 before the LM head, where the streams only collapse. `norm`
        names the sibling module that has the norm's weight. `feeds` is as for `RMSNorm`."""
        super().__init__()
        self.width, self.norm = width, norm
        self._fields = (streams, width, rounds, float(eps), float(norm_eps))
        self._consumer = [feeds]  # in a list, so that it is not a submodule

    def plan(self, context: Context, name: str) -> None:
        self._quantizer = find_quantizer(self._consumer[0], self.width)
        scheme = self._quantizer.scheme if self._quantizer else None
        self._spec = spec = ops.StreamsSpec(context.dtype, *self._fields, scheme)
        self.site = context.site(ops.mix_streams, spec)
        # One scale serves the input gates, one the output gates, and one the matrix.
        self._scaled = [spec.streams, spec.streams, spec.streams**2][: 3 if spec.rounds else 1]
        self._shapes = {
            f"{name}_fn": (spec.outputs, spec.streams * self.width),
            f"{name}_scale": (len(self._scaled),),
            f"{name}_base": (spec.outputs,),
            f"{name.rpartition('.')[0]}.{self.norm}.weight".lstrip("."): (self.width,),
        }
        for tensor, shape in self._shapes.items():
            context.checkpoint.expect(tensor, shape)

    def nbytes(self, context: Context) -> int:
        return int(self.work(1)[0])

    def work(self, tokens: int) -> tuple[float, float]:
        size = self._spec.outputs * self._spec.streams * self.width
        return size * torch.float32.itemsize, tokens * size

    def load(self, context: Context) -> None:
        *own, norm = self._shapes.items()
        projection, scales, base = (context.read_tensor(*each, torch.float32) for each in own)
        scale = torch.cat([each.expand(n) for each, n in zip(scales, self._scaled, strict=True)])
        self._weights = ops.StreamWeights(projection, scale, base, context.read_tensor(*norm))

    def forward(
        self, x: Tensor, streams: Tensor | None = None, mixing: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Takes the last sublayer's output, and what the last connection returned beside its input.
        Returns the next sublayer's input, the streams and their mixing: see `ops.mix_streams`."""
        quantizer = self._quantizer
        constants = (self._weights, self._spec, quantizer.scale if quantizer else 1.0)
        out, streams, mixing, quantized = self.site.run(x, streams, mixing, *constants)
        if quantizer:
            quantizer.remember(out, quantized)
        return out, streams, mixing
