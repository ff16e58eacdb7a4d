"""Routing, dispatch and combine, for a mixture of experts."""

import torch
from torch import Tensor

from core.ops import RouteSpec
from core_cpu.launch import contiguous, empty, launch

_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")  # as numbered in csrc/kernels.h


def route(
    logits: Tensor,
    bias: Tensor | None,
    spec: RouteSpec,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tokens = logits.shape[0]
    token_ids = None if token_ids is None else contiguous(token_ids, torch.int32, tokens)
    out = empty((tokens, spec.top_k), torch.int32), empty((tokens, spec.top_k))
    launch(
        "route",
        *(*out, contiguous(logits, width=spec.experts), bias, table, token_ids),
        *(tokens, spec.experts, spec.top_k, _SCORINGS.index(spec.scoring)),
        *(spec.groups, spec.top_groups, spec.group_best, spec.norm, spec.scale),
    )
    return out


def dispatch(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, top_k), width = ids.shape, x.shape[1]
    out = (
        empty((tokens * top_k, width)),
        empty((experts + 1,), torch.int32),
        empty(ids.shape, torch.int32),
    )
    x = contiguous(x).view(tokens, width)
    launch("dispatch", *out, x, contiguous(ids, torch.int32), tokens, top_k, experts, width)
    return out


def combine(y: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    out = empty((places.shape[0], y.shape[1]))
    shared = None if shared is None else contiguous(shared).view(out.shape)
    weights = contiguous(weights).view(places.shape)
    launch("combine", out, contiguous(y), places, weights, shared, *places.shape, y.shape[1])
    return out
