"""Norms and activations."""

from typing import Any, ClassVar

from torch import Tensor, nn

from core import ops
from core.errors import StartupError
from core.layers.layer import Context, Layer
from core.layers.rounding import first_rounding
from core.ops.rowwise import ACTIVATIONS
from core.weights import Quantized

_ALIASES = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class _Norm(Layer):
    op: ClassVar[ops.Op]

    def __init__(
        self,
        width: int,
        eps: float,
        *,
        bias: bool = False,
        heads: tuple[int, int] | None = None,
    ) -> None:
        """With `heads`, each head of an input [tokens, heads, width] has weights of its own. Give
        their number, and the number of KV heads that they follow from rank to rank."""
        super().__init__()
        self.width, self.eps, self.has_bias, self.heads = width, eps, bias, heads
        self.shape = (heads[0], width) if heads else (width,)

    def plan(self, context: Context, name: str) -> None:
        self.names = [f"{name}.weight", f"{name}.bias"][: 1 + self.has_bias]
        for tensor in self.names:
            context.checkpoint.expect(tensor, self.shape)
        self.share = context.split_heads(*self.heads)[0] if self.heads else None
        heads = self.share.width if self.share else 0
        self.site = context.site(
            self.op, ops.NormSpec(context.dtype, self.width, self.has_bias, heads)
        )

    def load(self, context: Context) -> None:
        self.weight, *rest = (
            context.read_tensor(n, self.shape, rows=self.share) for n in self.names
        )
        self.bias = rest[0] if rest else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum, which is the next residual."""
        return self.site.run(x, residual, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
    op = ops.layer_norm


class RMSNorm(_Norm):
    op = ops.rms_norm
    late = True

    def __init__(
        self, width: int, eps: float, *, feeds: nn.Module | None = None, **options: Any
    ) -> None:
        """If the module that it `feeds` quantises its input, the norm does that in passing."""
        super().__init__(width, eps, **options)
        self.feeds = [None if options else feeds]  # a list, so that it is not taken for a child

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self.wanted = first_rounding(self.feeds[0], self.width)
        if self.wanted:
            spec = ops.QuantizeSpec(context.dtype, self.width, self.wanted.scheme)
            self.fusion = context.site(ops.rms_norm_quantize, spec)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not (wanted := self.wanted):
            return super().forward(x, residual)
        inputs = (x, residual, self.weight, self.eps, wanted.scheme, wanted.scale)
        out, total, rounded = self.fusion.run(*inputs)
        wanted.attach(out, rounded)
        return out, total


def activation_kind(name: str) -> str:
    """Our name for the function that transformers calls `name`."""
    if (kind := _ALIASES.get(name, name)) not in ACTIVATIONS:
        known = ", ".join(sorted({*ACTIVATIONS, *_ALIASES}))
        raise StartupError(f"The activation {name!r} is not supported; these are: {known}.")
    return kind


class Activation(Layer):
    """The function that transformers calls `name`, on the outputs of a `ColumnLinear`. If `gated`,
    it takes [gate, up] side by side, each `width` wide."""

    late = True

    def __init__(
        self, name: str, width: int, *, gated: bool = False, feeds: nn.Module | None = None
    ) -> None:
        """With `feeds`, the result may be quantised, and is then good for that layer alone."""
        super().__init__()
        self.kind, self.width, self.gated, self.feeds = activation_kind(name), width, gated, [feeds]

    def plan(self, context: Context, name: str) -> None:
        dtype, width, kind = context.dtype, context.split(self.width).width, self.kind
        self.wanted = first_rounding(self.feeds[0], width)
        if self.wanted:
            fused = ops.ActivationQuantizeSpec(dtype, width, self.wanted.scheme, kind, self.gated)
            self.site = context.site(ops.activation_quantize, fused)
        else:
            self.site = context.site(
                ops.activation, ops.ActivationSpec(dtype, kind, width, self.gated)
            )

    def forward(self, x: Tensor) -> Tensor | Quantized:
        rounding = (self.wanted.scheme, self.wanted.scale) if self.wanted else ()
        return self.site.run(x, self.kind, self.gated, *rounding)
