"""The ops that read a weight matrix."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.weights import Packing, Quantized, Weight

_PIECE = 1 << 20  # elements to dequantise at once


class LinearSpec(Spec, frozen=True):
    outputs: int
    inputs: int
    packing: Packing
    bias: bool
    rounded: bool = False
    """Whether a kernel may round its input to the weights' dtype."""

    @property
    def tolerance(self) -> float:
        return 2e-3 if self.packing.activations else 0  # fp8 units sum in fewer bits than fp32's


class HeadLinearSpec(Spec, frozen=True):
    heads: int
    outputs: int
    inputs: int
    packing: Packing


class EmbeddingSpec(Spec, frozen=True):
    vocabulary: int
    width: int
    packing: Packing


def multiply(x: Tensor, weight: Weight, index: int = 0) -> Tensor:
    """x times the transpose of one matrix of the stack, which is never widened all at once."""
    first, last = index * weight.outputs, (index + 1) * weight.outputs
    piece = _PIECE if x.is_cpu else _PIECE * 32
    step = weight.outputs if weight.data.dtype == x.dtype else max(1, piece // weight.inputs)
    pieces = (slice(start, min(start + step, last)) for start in range(first, last, step))
    products = [x @ weight.dequantize(rows, x.dtype).T for rows in pieces]
    return products[0] if len(products) == 1 else torch.cat(products, dim=-1)


def exact(x: Tensor | Quantized) -> Tensor:
    """Matrix units multiply codes, and scale the sums, so nothing is rounded to 16 bits first."""
    return x.dequantize(torch.float32) if isinstance(x, Quantized) else x


def _try_linear(linear: Any, spec: LinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs)
    bias = samples.normal(spec.outputs) if spec.bias else None
    if samples.platform.compiles:  # every size that may have a variant of its own
        lengths: tuple[int, ...] = (1, 37, 259)
    else:  # the long batch is what costs time, so the largest matrices get a shorter one
        lengths = (1, 5, 131 if spec.outputs * spec.inputs < 1 << 24 else 19)
    for tokens in lengths:
        x = samples.input(tokens, spec.inputs, spec.packing)
        # Inputs that are rounded already, so that kernels agree whether they round or not.
        if spec.rounded and isinstance(x, Tensor):
            x = x.to(getattr(torch, spec.packing.element)).to(x.dtype)
        yield linear(x, weight, bias)


@op(LinearSpec, _try_linear, tolerance=3e-5, heavy=True)
def linear(x: Tensor | Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    """x [..., inputs] times the weight's transpose, plus bias [outputs].

    x is quantised if, and as, the weight's packing says.
    """
    out = multiply(exact(x), weight)
    return (out if bias is None else out + bias).to(x.dtype)


def _try_head_linear(linear: Any, spec: HeadLinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs, stack=spec.heads)
    for tokens in (1, 37):
        yield linear(samples.normal(tokens, spec.heads, spec.inputs + 8)[..., :-8], weight)


@op(HeadLinearSpec, _try_head_linear, tolerance=3e-5, heavy=True)
def head_linear(x: Tensor, weight: Weight) -> Tensor:
    """Each head of x [tokens, heads, inputs] meets its own matrix of the stack."""
    matrices = weight.dequantize(slice(None), x.dtype).unflatten(0, (weight.stack, -1))
    return torch.einsum("thi,hoi->tho", x, matrices)


def _try_embedding(embedding: Any, spec: EmbeddingSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.vocabulary, spec.width)
    for ids in (samples.tensor([0, spec.vocabulary - 1]), samples.integers(spec.vocabulary, 67)):
        yield embedding(ids, weight, getattr(torch, spec.dtype))


@op(EmbeddingSpec, _try_embedding)
def embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight's rows at int32 ids [tokens]."""
    return weight.dequantize(ids, dtype)
