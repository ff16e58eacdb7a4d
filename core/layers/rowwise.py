"""Norms and activations."""

from typing import ClassVar

from torch import Tensor

from core import ops
from core.errors import StartupError
from core.layers.layer import Context, Layer
from core.ops.rowwise import ACTIVATIONS


class _Norm(Layer):
    op: ClassVar[ops.Op]

    def __init__(self, width: int, eps: float, *, bias: bool = False, heads: int = 0) -> None:
        """With `heads`, each head of an input [tokens, heads, width] has weights of its own."""
        super().__init__()
        self.width, self.eps, self.has_bias, self.heads = width, eps, bias, heads
        self.shape = (heads, width) if heads else (width,)

    def plan(self, context: Context, name: str) -> None:
        self.names = [f"{name}.weight", f"{name}.bias"][: 1 + self.has_bias]
        for tensor in self.names:
            context.checkpoint.expect(tensor, self.shape)
        spec = ops.NormSpec(context.dtype, self.width, self.has_bias, self.heads)
        self.site = context.site(self.op, spec)

    def load(self, context: Context) -> None:
        self.weight, *rest = (context.read_tensor(name, self.shape) for name in self.names)
        self.bias = rest[0] if rest else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum, which is the next residual."""
        return self.site.run(x, residual, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    op = ops.rms_norm


class LayerNorm(_Norm):
    op = ops.layer_norm


class Activation(Layer):
    """The function that transformers calls `name`. If `gated`, it takes [gate, up] side by side,
    each `width` wide."""

    _ALIASES: ClassVar = {
        "swish": "silu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
    }

    def __init__(self, name: str, width: int, *, gated: bool = False) -> None:
        super().__init__()
        self.kind, self.width, self.gated = self._ALIASES.get(name, name), width, gated
        if self.kind not in ACTIVATIONS:
            known = ", ".join(sorted({*ACTIVATIONS, *self._ALIASES}))
            raise StartupError(f"The activation {name!r} is not supported; these are: {known}.")

    def plan(self, context: Context, name: str) -> None:
        spec = ops.ActivationSpec(context.dtype, self.kind, self.width, self.gated)
        self.site = context.site(ops.activation, spec)

    def forward(self, x: Tensor) -> Tensor:
        return self.site.run(x, self.kind, self.gated)
