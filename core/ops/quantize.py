"""Quantising activations, alone and fused into the op that makes them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.ops.rowwise import Swiglu, activation, rms_norm
from core.weights import Activations, Quantized
from core.weights.scaling import quantize_activations

_STATIC_SCALE = 0.003  # small enough that some values saturate
_TIES = 0.02  # a value on the border of two codes may fall to either


class QuantizeSpec(Spec, frozen=True):
    """The spec of `quantize` and `rms_norm_quantize`."""

    width: int
    scheme: Activations


class NormQuantizeSpec(QuantizeSpec, frozen=True):
    """The spec of `rms_norm_quantize` for a weight that may be in fp32."""

    fp32_weight: bool = False
    """Whether the weight is fp32 although the activations are not."""


class ActivationQuantizeSpec(QuantizeSpec, frozen=True):
    """The spec of `activation_quantize`."""

    kind: str
    gated: bool
    swiglu: Swiglu | None = None
    """If set, it replaces the gated "silu", and is passed as the keyword `swiglu`."""


def _try_quantize(quantize: Any, spec: QuantizeSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in samples.token_counts(1, 37):
        x = samples.normal(tokens, spec.width) * samples.normal(tokens, 1).exp()
        x[1:2] = 0
        yield quantize(x, spec.scheme, _STATIC_SCALE).dequantize()


@op(QuantizeSpec, _try_quantize, outliers=_TIES)
def quantize(x: Tensor, scheme: Activations, scale: float) -> Quantized:
    """Quantise x [tokens, width]. Only a static scheme uses `scale`."""
    return quantize_activations(x, scheme, scale)


def _try_norm(norm: Any, spec: QuantizeSpec, samples: Samples) -> Iterator[Any]:
    fp32_weight = isinstance(spec, NormQuantizeSpec) and spec.fp32_weight
    weight = samples.normal(spec.width, dtype="float32" if fp32_weight else None)
    for tokens in samples.token_counts(1, 37):
        x = samples.normal(tokens, spec.width, std=0.1)
        for residual in (None, samples.normal(tokens, spec.width)):
            *plain, quantized = norm(x, residual, weight, 1e-3, spec.scheme, _STATIC_SCALE)
            yield (*plain, quantized.dequantize())


@op(QuantizeSpec, _try_norm, outliers=_TIES)
def rms_norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scheme: Activations,
    scale: float,
) -> tuple[Tensor, Tensor, Quantized]:
    """Return the two results of `rms_norm`, and then the first of them quantised."""
    out, total = rms_norm(x, residual, weight, None, eps)
    return out, total, quantize(out, scheme, scale)


def _try_activation(fused: Any, spec: ActivationQuantizeSpec, samples: Samples) -> Iterator[Tensor]:
    options = {"swiglu": spec.swiglu} if spec.swiglu else {}
    std = spec.swiglu.limit if spec.swiglu else 1.5  # so that some values pass the limit
    for tokens in samples.token_counts(1, 37):
        x = samples.normal(tokens, spec.width * (2 if spec.gated else 1), std=std)
        yield fused(x, spec.kind, spec.gated, spec.scheme, _STATIC_SCALE, **options).dequantize()


@op(ActivationQuantizeSpec, _try_activation, outliers=_TIES)
def activation_quantize(
    x: Tensor,
    kind: str,
    gated: bool,
    scheme: Activations,
    scale: float,
    swiglu: Swiglu | None = None,
) -> Quantized:
    """Return the result of `activation`, quantised."""
    return quantize(activation(x, kind, gated, swiglu), scheme, scale)
