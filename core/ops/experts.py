"""A mixture of experts in four ops: route, dispatch, multiply by group, and combine."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from core.ops.linear import LinearSpec, multiply
from core.ops.op import Samples, Spec, op
from core.weights import Weight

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
        ids = samples.integers(spec.experts, tokens, spec.top_k)
        yield dispatch(samples.normal(tokens, spec.width), ids, spec.experts)


@op(MixtureSpec, _try_dispatch)
def dispatch(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token once for each of its experts, in order of expert and then of token.

    Returns the copies, where each expert's begin [experts + 1], and where each went, as `ids`.
    """
    sorted_ids, order = ids.flatten().sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, bounds, out_int32=True)
    return x[order // ids.shape[1]], offsets, order.argsort().view_as(ids).int()


def _try_grouped_linear(grouped: Any, spec: LinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs, stack=3)
    for offsets in ([0, 1, 1, 2], [0, 0, 37, 40]):
        yield grouped(samples.normal(offsets[-1], spec.inputs), weight, samples.tensor(offsets))


@op(LinearSpec, _try_grouped_linear, tolerance=3e-5, capturable=False)
def grouped_linear(x: Tensor, weight: Weight, offsets: Tensor) -> Tensor:
    """Rows `offsets[e]` to `offsets[e + 1]` meet matrix e of the stack."""
    spans = enumerate(pairwise(offsets.tolist()))
    return torch.cat([multiply(x[a:b], weight, expert) for expert, (a, b) in spans if a < b])


def _try_combine(combine: Any, spec: MixtureSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in _TOKENS:
        y = samples.normal(tokens * spec.top_k, spec.width)
        places = samples.integers(len(y), tokens, spec.top_k)
        weights = samples.normal(tokens, spec.top_k, dtype="float32")
        yield combine(y, places, weights, None)
        yield combine(y, places, weights, samples.normal(tokens, spec.width))


@op(MixtureSpec, _try_combine)
def combine(y: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """Each token's weighted sum of its experts' outputs, plus `shared`, which is not weighted."""
    total = (y[places] * weights[..., None]).sum(1)
    return (total if shared is None else total + shared).to(y.dtype)
