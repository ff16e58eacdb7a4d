"""The ops that read a weight matrix."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.weights import Packing, Quantized, Weight

_CHUNK = 1 << 20  # elements to dequantise at once


class LinearSpec(Spec, frozen=True):
    """The spec of `linear` and `grouped_linear`."""

    outputs: int
    inputs: int
    packing: Packing
    bias: bool
    rounded: bool = False
    """Whether a kernel may round its input: to the weights' dtype or, if they are quantised, to
    int8 with a scale for each 32 columns."""
    expert_bias: bool = False
    """Whether `grouped_linear` is given the keyword `bias`."""

    @property
    def tolerance(self) -> float:
        return 2e-3 if self.packing.activations else 0  # fp8 units sum in fewer bits than fp32's


class HeadLinearSpec(Spec, frozen=True):
    """The spec of `head_linear`. The widths are those of one head."""

    heads: int
    outputs: int
    inputs: int
    packing: Packing


class EmbeddingSpec(Spec, frozen=True):
    """The spec of `embedding`."""

    vocabulary: int
    width: int
    packing: Packing


def multiply(x: Tensor, weight: Weight, index: int = 0) -> Tensor:
    """Multiply x by the transpose of one matrix of the stack, dequantising a chunk at a time."""
    first, last = index * weight.outputs, (index + 1) * weight.outputs
    chunk = _CHUNK if x.is_cpu else _CHUNK * 32
    step = weight.outputs if weight.data.dtype == x.dtype else max(1, chunk // weight.inputs)
    chunks = (slice(start, min(start + step, last)) for start in range(first, last, step))
    width = x.shape[-1] if weight.packing.permuted else weight.inputs
    products = [x @ weight.dequantize(rows, x.dtype)[:, :width].T for rows in chunks]
    return products[0] if len(products) == 1 else torch.cat(products, dim=-1)


def dequantized(x: Tensor | Quantized) -> Tensor:
    """Dequantise to fp32, as fp8 matrix units apply their scales to an fp32 accumulator."""
    return x.dequantize(torch.float32) if isinstance(x, Quantized) else x


def trial_input(spec: LinearSpec, samples: Samples, tokens: int) -> Tensor | Quantized:
    """Inputs that are rounded already, so that kernels agree whether they round or not."""
    x = samples.input(tokens, spec.inputs, spec.packing)
    if not spec.rounded or not isinstance(x, Tensor):
        return x
    if not spec.packing.scale:
        return x.to(getattr(torch, spec.packing.element)).to(x.dtype)
    if spec.packing.permuted:  # any 32 of the inputs may share a scale
        return x.sign()
    blocks = torch.nn.functional.pad(x, (0, -spec.inputs % 32)).unflatten(1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales).round() * scales).flatten(1)[:, : spec.inputs]


def _try_linear(linear: Any, spec: LinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs)
    bias = samples.normal(spec.outputs) if spec.bias else None
    if samples.platform.compiles:  # every size that may have a variant of its own
        lengths: tuple[int, ...] = (1, 37, 259)
    else:  # the long batch is what costs time, so the largest matrices get a shorter one
        lengths = (1, 5, 131 if spec.outputs * spec.inputs < 1 << 24 else 19)
    for tokens in samples.token_counts(*lengths):
        yield linear(trial_input(spec, samples, tokens), weight, bias)


@op(LinearSpec, _try_linear, tolerance=3e-5, heavy=True)
def linear(x: Tensor | Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    """x [..., inputs] times the weight's transpose, plus bias [outputs].

    x is quantised if the weight's packing has `activations`.
    """
    out = multiply(dequantized(x), weight)
    return (out if bias is None else out + bias).to(x.dtype)


def _try_head_linear(linear: Any, spec: HeadLinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs, stack=spec.heads)
    for tokens in samples.token_counts(1, 37):
        yield linear(samples.normal(tokens, spec.heads, spec.inputs + 8)[..., :-8], weight)


@op(HeadLinearSpec, _try_head_linear, tolerance=3e-5, heavy=True)
def head_linear(x: Tensor, weight: Weight) -> Tensor:
    """Multiply each head of x [tokens, heads, inputs] by its own matrix of the stack."""
    matrices = weight.dequantize(slice(None), x.dtype).unflatten(0, (weight.stack, -1))
    return torch.einsum("thi,hoi->tho", x, matrices)


def _try_embedding(embedding: Any, spec: EmbeddingSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.vocabulary, spec.width)
    random = [samples.integers(spec.vocabulary, count) for count in samples.token_counts(67)]
    for ids in (samples.tensor([0, spec.vocabulary - 1]), *random):
        yield embedding(ids, weight, getattr(torch, spec.dtype))


@op(EmbeddingSpec, _try_embedding)
def embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight's rows at int32 ids [tokens]."""
    return weight.dequantize(ids, dtype)
