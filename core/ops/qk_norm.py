"""The RMS norms of queries and keys over all heads at once.

Ranks hold different heads, so the norm is two ops, with a sum over ranks between them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op


class QKNormSpec(Spec, frozen=True):
    """The spec of `square_sums` and `qk_norm`. Each pair is for the queries, and then the keys."""

    widths: tuple[int, int]
    """The values of a token that this rank has."""
    counts: tuple[int, int]
    """The squares in a sum over all ranks. A KV head that several ranks hold counts for each."""


def _inputs(spec: QKNormSpec, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
    for tokens in samples.token_counts(1, 37):
        q, k, _ = samples.normal(tokens, sum(spec.widths) + 16).split([*spec.widths, 16], dim=1)
        yield q, k


def _try_square_sums(square_sums: Any, spec: QKNormSpec, samples: Samples) -> Iterator[Tensor]:
    for q, k in _inputs(spec, samples):
        yield from square_sums(q, k).unbind(1)


@op(QKNormSpec, _try_square_sums)
def square_sums(q: Tensor, k: Tensor) -> Tensor:
    """The sum of the squares in each row of q and of k, as fp32 [tokens, 2]."""
    return torch.stack([x.float().square().sum(1) for x in (q, k)], dim=1)


def _try_qk_norm(qk_norm: Any, spec: QKNormSpec, samples: Samples) -> Iterator[Any]:
    weights = samples.normal(sum(spec.widths))
    for q, k in _inputs(spec, samples):
        sums = samples.normal(len(q), 2, std=spec.counts[1], dtype="float32").abs()
        yield qk_norm(q, k, sums, weights, 0.1, spec)


@op(QKNormSpec, _try_qk_norm)
def qk_norm(
    q: Tensor, k: Tensor, sums: Tensor, weights: Tensor, eps: float, spec: QKNormSpec
) -> tuple[Tensor, Tensor]:
    """Normalise q and k [tokens, width] by the `square_sums` of all ranks. `weights` has those of
    q, and then those of k."""
    parts = zip((q, k), sums.split(1, dim=1), spec.counts, weights.split(spec.widths), strict=True)
    q, k = (
        (x.float() * torch.rsqrt(total / count + eps) * weight).to(x.dtype)
        for x, total, count, weight in parts
    )
    return q, k
