"""A mixture of experts in four ops: route, dispatch, multiply by group, and combine. The last
three also come fused."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from core.ops.linear import LinearSpec, exact, multiply
from core.ops.op import Samples, Spec, op
from core.ops.quantize import quantize
from core.ops.rowwise import activation
from core.weights import Packing, Quantized, Weight

_TOKENS = (1, 37)


class RouteSpec(Spec, frozen=True):
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: bool = False
    """Whether a bias joins the scores in choosing experts. It never enters their weights."""
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    """Experts come only from the top groups, which rank by the sum of so many best scores."""
    norm: float = 0
    """Weights are divided by this p-norm of theirs, unless it is 0,"""
    scale: float = 1
    """and then multiplied by this."""


class MixtureSpec(Spec, frozen=True):
    width: int
    experts: int
    top_k: int


class ExpertsSpec(Spec, frozen=True):
    width: int
    inner: int
    experts: int
    top_k: int
    kind: str
    gate_up: Packing
    down: Packing
    partial: bool = False
    """Whether other ranks hold some of the experts."""

    def stand_ins(self, samples: Samples, few: int) -> int:
        """How many experts to make up. A library may choose its kernels by their number, so where
        libraries compete it is the real one, if that is not too large."""
        each = self.gate_up.nbytes(3 * self.inner, self.width)
        real = samples.platform.times_rivals and self.experts * each < 4 << 30
        return max(self.top_k, self.experts if real else min(self.experts, few))

    @property
    def tolerance(self) -> float:
        """A slight difference in the first multiply can move an input of the next by a code."""
        if scheme := self.down.activations:
            return 0.06 if scheme.packing.bits == 8 else 0.2
        return 4 * torch.finfo(getattr(torch, self.dtype)).eps


def _try_route(route: Any, spec: RouteSpec, samples: Samples) -> Iterator[Any]:
    bias = samples.normal(spec.experts, std=0.3) if spec.bias else None
    for tokens in _TOKENS:
        yield route(samples.normal(tokens, spec.experts), bias, spec)


@op(RouteSpec, _try_route)
def route(logits: Tensor, bias: Tensor | None, spec: RouteSpec) -> tuple[Tensor, Tensor]:
    """From fp32 logits [tokens, experts], each token's int32 experts, best first, and weights."""
    scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
    merit = scores if bias is None else scores + bias
    if spec.top_groups < spec.groups:
        grouped = merit.unflatten(-1, (spec.groups, -1))
        ranks = grouped.topk(spec.group_best).values.sum(-1)
        rejected = ranks.topk(spec.groups - spec.top_groups, largest=False).indices
        mask = torch.zeros_like(ranks).scatter_(-1, rejected, -torch.inf)
        merit = (grouped + mask[..., None]).flatten(-2)
    ids = merit.topk(spec.top_k).indices
    weights = scores.gather(-1, ids)
    if spec.norm:
        weights = weights / (weights.norm(spec.norm, dim=-1, keepdim=True) + 1e-20)
    return ids.int(), weights * spec.scale


def _try_dispatch(dispatch: Any, spec: MixtureSpec, samples: Samples) -> Iterator[Any]:
    for tokens in _TOKENS:
        ids = samples.integers(spec.experts + 1, tokens, spec.top_k)
        yield dispatch(samples.normal(tokens, spec.width), ids, spec.experts)


@op(MixtureSpec, _try_dispatch)
def dispatch(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token once for each of its experts, in order of expert and then of token.

    Returns the copies, where each expert's begin [experts + 1], and where each went, as `ids`.
    Copies for the id `experts` come last.
    """
    sorted_ids, order = ids.flatten().sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, bounds, out_int32=True)
    return x[order // ids.shape[1]], offsets, order.argsort().view_as(ids).int()


def _try_grouped_linear(grouped: Any, spec: LinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs, stack=3)
    for offsets in ([0, 1, 1, 2], [0, 0, 37, 40]):
        x = samples.input(offsets[-1], spec.inputs, spec.packing)
        yield grouped(x, weight, samples.tensor(offsets))


@op(LinearSpec, _try_grouped_linear, tolerance=3e-5, heavy=True, capturable=False)
def grouped_linear(x: Tensor | Quantized, weight: Weight, offsets: Tensor) -> Tensor:
    """Rows `offsets[e]` to `offsets[e + 1]` meet matrix e of the stack. Later rows of the result
    may hold anything."""
    rows = exact(x)
    out = rows.new_empty(len(rows), weight.outputs, dtype=x.dtype)
    for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
        if start < stop:
            out[start:stop] = multiply(rows[start:stop], weight, expert)
    return out


def _try_combine(combine: Any, spec: MixtureSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in _TOKENS:
        y = samples.normal(tokens * spec.top_k, spec.width)
        places = samples.integers(len(y), tokens, spec.top_k)
        weights = samples.normal(tokens, spec.top_k, dtype="float32")
        y[-1:] = torch.nan
        weights *= places < len(y) - 1
        yield combine(y, places, weights, None)
        yield combine(y, places, weights, samples.normal(tokens, spec.width))


@op(MixtureSpec, _try_combine)
def combine(y: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """Each token's weighted sum of its experts' outputs, plus `shared`, which is not weighted.

    An output whose weight is 0 is not read.
    """
    weights = weights[..., None]
    total = (y[places] * weights).where(weights != 0, 0).sum(1)
    return (total if shared is None else total + shared).to(y.dtype)


def _try_experts(experts: Any, spec: ExpertsSpec, samples: Samples) -> Iterator[Tensor]:
    count = spec.stand_ins(samples, 4)
    gate_up = samples.weight(spec.gate_up, 2 * spec.inner, spec.width, count)
    down = samples.weight(spec.down, spec.width, spec.inner, count)
    gate_up, down = (replace(weight, input_scale=0.02) for weight in (gate_up, down))
    for load in (0, 5, 37, 131):  # rows for each expert
        tokens = max(1, load * count // spec.top_k)
        x, scheme = samples.normal(tokens, spec.width), spec.gate_up.activations
        ids = samples.normal(tokens, count + spec.partial, dtype="float32").topk(spec.top_k).indices
        weights = samples.normal(tokens, spec.top_k, dtype="float32") * (ids < count)
        rounded = quantize(x, scheme, gate_up.input_scale) if scheme else None
        for shared in (None, samples.normal(tokens, spec.width, std=0.3))[: 1 if load else 2]:
            yield experts(x, rounded, gate_up, down, ids.int(), weights, shared, spec.kind)


@op(ExpertsSpec, _try_experts, tolerance=3e-5, fusion=True, capturable=False)
def experts(
    x: Tensor,
    rounded: Quantized | None,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    kind: str,
) -> Tensor:
    """All that follows routing, with a gated activation of that `kind`.

    `rounded` is x as `gate_up` takes it. An id equal to the size of the stack is an expert of
    another rank, and has the weight 0.
    """

    def project(rows: Tensor, weight: Weight) -> Tensor:
        scheme = weight.packing.activations
        inputs = quantize(rows, scheme, weight.input_scale) if scheme else rows
        return grouped_linear(inputs, weight, offsets)

    copies, offsets, places = dispatch(x, ids, gate_up.stack)
    inner = activation(project(copies, gate_up), kind, True)
    return combine(project(inner, down), places, weights, shared)
