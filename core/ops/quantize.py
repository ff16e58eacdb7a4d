"""Quantising activations, alone and fused into the op that makes them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.ops.rowwise import activation, rms_norm
from core.weights import Activations, Quantized
from core.weights.scaling import quantize_activations

_TOKENS = (1, 37)
_STATIC_SCALE = 0.003  # small enough that some values saturate
_TIES = 0.02  # a value on the border of two codes may fall to either


class QuantizeSpec(Spec, frozen=True):
    width: int
    scheme: Activations


class ActivationQuantizeSpec(QuantizeSpec, frozen=True):
    kind: str
    gated: bool


def _try_quantize(quantize: Any, spec: QuantizeSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in _TOKENS:
        x = samples.normal(tokens, spec.width) * samples.normal(tokens, 1).exp()
        x[1:2] = 0
        yield quantize(x, spec.scheme, _STATIC_SCALE).dequantize()


@op(QuantizeSpec, _try_quantize, outliers=_TIES)
def quantize(x: Tensor, scheme: Activations, scale: float) -> Quantized:
    """x is [tokens, width]. Only a static scheme uses `scale`."""
    return quantize_activations(x, scheme, scale)


def _try_norm(norm: Any, spec: QuantizeSpec, samples: Samples) -> Iterator[Any]:
    weight = samples.normal(spec.width)
    for tokens in _TOKENS:
        x = samples.normal(tokens, spec.width, std=0.1)
        for residual in (None, samples.normal(tokens, spec.width)):
            *plain, rounded = norm(x, residual, weight, 1e-3, spec.scheme, _STATIC_SCALE)
            yield (*plain, rounded.dequantize())


@op(QuantizeSpec, _try_norm, outliers=_TIES)
def rms_norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scheme: Activations,
    scale: float,
) -> tuple[Tensor, Tensor, Quantized]:
    """What `rms_norm` returns, and the first of those quantised."""
    out, total = rms_norm(x, residual, weight, None, eps)
    return out, total, quantize(out, scheme, scale)


def _try_activation(fused: Any, spec: ActivationQuantizeSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in _TOKENS:
        x = samples.normal(tokens, spec.width * (2 if spec.gated else 1), std=1.5)
        yield fused(x, spec.kind, spec.gated, spec.scheme, _STATIC_SCALE).dequantize()


@op(ActivationQuantizeSpec, _try_activation, outliers=_TIES)
def activation_quantize(
    x: Tensor, kind: str, gated: bool, scheme: Activations, scale: float
) -> Quantized:
    return quantize(activation(x, kind, gated), scheme, scale)
