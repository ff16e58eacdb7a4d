"""Small fusions that save a GPU some launches. Without a kernel, a layer runs the separate ops."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from core.ops.experts import MixtureSpec
from core.ops.linear import LinearSpec
from core.ops.op import Samples, Spec, op
from core.ops.quantize import quantize
from core.ops.rowwise import rms_norm
from core.weights import Activations, Quantized, Weight


class NormPairSpec(Spec, frozen=True):
    """The spec of `rms_norm_pair`."""

    first: int
    """The width of the first norm."""
    second: int
    """The width of the second norm."""
    fp32_weight: bool = False
    """Whether the weights are fp32 although the activations are not."""
    scheme: Activations | None = None
    """If set, the first result is also quantised."""


def _try_linear_fp32(linear: Any, spec: LinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs)
    bias = samples.normal(spec.outputs, dtype="float32") if spec.bias else None
    for tokens in samples.token_counts(1, 37):
        yield linear(samples.normal(tokens, spec.inputs), weight, bias)


@op(LinearSpec, _try_linear_fp32, tolerance=2e-4, fusion=True)
def linear_fp32(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """`linear` of x [tokens, inputs] and an unquantised weight, with an fp32 result and bias.

    Products of 16-bit values are exact in fp32, so this loses nothing to a multiply in fp32.
    """
    out = x.float() @ weight.data.float().T
    return out if bias is None else out + bias


def _try_norm_pair(norm: Any, spec: NormPairSpec, samples: Samples) -> Iterator[Any]:
    widths = [spec.first, spec.second]
    dtype = "float32" if spec.fp32_weight else None
    weights = tuple(samples.normal(width, dtype=dtype) for width in widths)
    for tokens in samples.token_counts(1, 37):
        inputs = [samples.normal(tokens, sum(widths), std=0.1).split(widths, 1)]
        if spec.first == spec.second and not spec.scheme:
            inputs.append(samples.normal(tokens, 4, spec.first, std=0.1).split([3, 1], 1))
        for x, y in inputs:
            *plain, quantized = norm(x, y, weights, 1e-3, spec.scheme, 0.003)
            yield (*plain, quantized.dequantize()) if quantized else tuple(plain)


@op(NormPairSpec, _try_norm_pair, outliers=0.02, fusion=True)
def rms_norm_pair(
    x: Tensor,
    y: Tensor,
    weights: tuple[Tensor, Tensor],
    eps: float,
    scheme: Activations | None,
    scale: float,
) -> tuple[Tensor, Tensor, Quantized | None]:
    """Return the `rms_norm` of x and of y, and with a `scheme`, the first of them quantised."""
    x, y = rms_norm(x, None, weights[0], None, eps)[0], rms_norm(y, None, weights[1], None, eps)[0]
    return x, y, quantize(x, scheme, scale) if scheme else None


def _try_local_experts(localize: Any, spec: MixtureSpec, samples: Samples) -> Iterator[Any]:
    for tokens in samples.token_counts(1, 300):
        ids = samples.integers(3 * spec.experts, tokens, spec.top_k)
        weights = samples.normal(tokens, spec.top_k, dtype="float32")
        yield localize(ids, weights, spec.experts, 2 * spec.experts - 1, spec.experts)


@op(MixtureSpec, _try_local_experts, fusion=True)
def local_experts(
    ids: Tensor, weights: Tensor, start: int, stop: int, absent: int
) -> tuple[Tensor, Tensor]:
    """Number the experts from `start` to `stop`, which this rank holds, from 0. A choice of any
    other expert gets the id `absent` and the weight 0."""
    here = (ids >= start) & (ids < stop)
    return (ids - start).masked_fill(~here, absent), weights * here
