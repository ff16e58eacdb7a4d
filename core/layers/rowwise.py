"""Norms, activations and gates."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from core import ops
from core.errors import StartupError
from core.layers.input_quantizer import find_quantizer
from core.layers.layer import Context, Layer
from core.ops.gating import GATES
from core.ops.rowwise import ACTIVATIONS
from core.weights import Quantized

_ALIASES = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class _Norm(Layer):
    """The base of the norms, which add a residual before they normalise."""

    op: ClassVar[ops.Op]
    offset = 0.0
    """What is added to the weight before it multiplies, such as 1 in Gemma."""
    weighted = True

    def __init__(
        self,
        width: int,
        eps: float,
        *,
        bias: bool = False,
        heads: tuple[int, int] | None = None,
    ) -> None:
        """With `heads`, each head of an input [tokens, heads, width] has weights of its own. Give
        the numbers of heads and of KV heads, which together decide each rank's share."""
        super().__init__()
        self.width, self.eps, self.has_bias, self.heads = width, eps, bias, heads
        self.shape = (heads[0], width) if heads else (width,)

    def plan(self, context: Context, name: str) -> None:
        self._name = name
        if self.weighted:
            context.checkpoint.expect(f"{name}.weight", self.shape)
        if self.has_bias:
            context.checkpoint.expect(f"{name}.bias", self.shape)
        self.share = context.split_heads(*self.heads)[0] if self.heads else None
        heads = self.share.width if self.share else 0
        # In bf16, 1 + w would round small weights away, so it is kept in fp32.
        self.fp32_weight = bool(self.offset) and context.dtype != "float32"
        spec = ops.NormSpec(context.dtype, self.width, self.has_bias, heads, self.fp32_weight)
        self.site = context.site(self.op, spec)

    def load(self, context: Context) -> None:
        dtype = torch.float32 if self.fp32_weight else getattr(torch, context.dtype)
        if self.weighted:
            weight = context.read_tensor(f"{self._name}.weight", self.shape, dtype, self.share)
            self.weight = weight + self.offset if self.offset else weight
        else:
            shape = (self.share.width, self.width) if self.share else self.shape
            self.weight = torch.ones(shape, dtype=dtype, device=context.platform.device)
        self.bias = None
        if self.has_bias:
            self.bias = context.read_tensor(f"{self._name}.bias", self.shape, rows=self.share)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum, which is the next residual."""
        return self.site.run(x, residual, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
    """A norm that subtracts the mean and divides by the standard deviation."""

    op = ops.layer_norm


class RMSNorm(_Norm):
    """A norm that divides by the root mean square."""

    op = ops.rms_norm
    late = True

    def __init__(
        self,
        width: int,
        eps: float,
        *,
        feeds: nn.Module | None = None,
        offset: float = 0.0,
        weighted: bool = True,
        **options: Any,
    ) -> None:
        """If the module that it `feeds` quantises its input, the norm's kernel does that too.

        It multiplies by `offset` + weight. A norm that is not `weighted` reads no tensor.
        """
        super().__init__(width, eps, **options)
        self.offset, self.weighted = offset, weighted
        self._consumer = [None if options else feeds]  # in a list, so that it is not a submodule
        self._summands: list[Any] = []
        self._with_sum: ops.Site | None = None

    def _offer_sum(self, layer: nn.Module) -> None:
        """Note a layer whose result, a sum over ranks, goes to this norm and nowhere else."""
        self._summands = [] if self.has_bias or self.heads else [layer]

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self._quantizer = find_quantizer(self._consumer[0], self.width)
        if self._quantizer:
            fields = (context.dtype, self.width, self._quantizer.scheme)
            spec = ops.QuantizeSpec(*fields)
            if self.fp32_weight:
                spec = ops.NormQuantizeSpec(*fields, fp32_weight=True)
            self.fusion = context.site(ops.rms_norm_quantize, spec)
        if any(layer._ends_in_sum for layer in self._summands):
            self._group = context.group
            scheme = self._quantizer.scheme if self._quantizer else None
            sizes = (context.dtype, self.width, context.group.size)
            fused = ops.AllReduceNormSpec(*sizes, scheme, self.fp32_weight)
            self._with_sum = context.site(ops.all_reduce_rms_norm, fused)

    def load(self, context: Context) -> None:
        super().load(context)
        if self._with_sum and self._with_sum.fused:
            self._summands[0]._all_reduce = None  # it now returns this rank's part of the sum
        else:
            self._with_sum = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        quantizer = self._quantizer
        if self._with_sum:
            quantization = (quantizer.scheme, quantizer.scale) if quantizer else (None, 1.0)
            summed = (x, residual, self.weight, self.eps, self._group)
            out, total, quantized = self._with_sum.run(*summed, *quantization)
            if quantizer:
                quantizer.remember(out, quantized)
            return out, total
        if not quantizer:
            return super().forward(x, residual)
        inputs = (x, residual, self.weight, self.eps, quantizer.scheme, quantizer.scale)
        out, total, quantized = self.fusion.run(*inputs)
        quantizer.remember(out, quantized)
        return out, total


def activation_kind(name: str) -> str:
    """Return Core's name for the function that transformers calls `name`."""
    if (kind := _ALIASES.get(name, name)) not in ACTIVATIONS:
        known = ", ".join(sorted({*ACTIVATIONS, *_ALIASES}))
        raise StartupError(f"The activation {name!r} is not supported; these are: {known}.")
    return kind


class Activation(Layer):
    """The function that transformers calls `name`, applied to the output of a `ColumnLinear`. If
    `gated`, it takes [gate, up] side by side, each `width` wide."""

    late = True

    def __init__(
        self,
        name: str,
        width: int,
        *,
        gated: bool = False,
        feeds: nn.Module | None = None,
        swiglu: ops.Swiglu | None = None,
    ) -> None:
        """With `feeds`, the result may be quantised, and only that layer can then take it.
        `swiglu` replaces a gated function."""
        super().__init__()
        self.kind = "silu" if swiglu else activation_kind(name)
        self.width, self.gated, self.swiglu = width, gated, swiglu
        self._options = {"swiglu": swiglu} if swiglu else {}
        self._consumer = [feeds]  # in a list, so that it is not a submodule

    def plan(self, context: Context, name: str) -> None:
        dtype, width, kind = context.dtype, context.split(self.width).width, self.kind
        # A LoRA update needs the result unquantised, so the consumer then quantises it itself.
        consumer = None if context.platform.settings.enable_lora else self._consumer[0]
        self._quantizer = quantizer = find_quantizer(consumer, width)
        if quantizer:
            fused = ops.ActivationQuantizeSpec(
                dtype, width, quantizer.scheme, kind, self.gated, self.swiglu
            )
            self.site = context.site(ops.activation_quantize, fused)
        else:
            plain = ops.ActivationSpec(dtype, kind, width, self.gated, self.swiglu)
            self.site = context.site(ops.activation, plain)

    def forward(self, x: Tensor) -> Tensor | Quantized:
        if quantizer := self._quantizer:
            quantization = (quantizer.scheme, quantizer.scale)
            return self.site.run(x, self.kind, self.gated, *quantization, **self._options)
        return self.site.run(x, self.kind, self.gated, **self._options)


class Gate(Layer):
    """A product x * f(gate), where `kind` names f: an activation, "sigmoid" or "identity"."""

    def __init__(
        self,
        kind: str,
        width: int,
        *,
        per: Literal["value", "token", "tensor"] = "value",
        heads: tuple[int, int] | None = None,
    ) -> None:
        """`per` says whether the gate is [tokens, width], [tokens, 1] or [1, 1]. With `heads`, the
        numbers of query and KV heads, `width` is that of one head, and ranks have their own heads.
        """
        super().__init__()
        self.kind = kind if kind in GATES else activation_kind(kind)
        self.width, self.per, self.heads = width, per, heads

    def plan(self, context: Context, name: str) -> None:
        width = self.width * (context.split_heads(*self.heads)[0].width if self.heads else 1)
        spec = ops.GateSpec(context.dtype, self.kind, width, self.per)
        self.site = context.site(ops.gated_mul, spec)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.site.run(x, gate, self.kind)
