"""Drafting by n-gram lookup."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op


class LookupSpec(Spec, frozen=True):
    """The spec of `lookup`: the n-gram lengths to match, and how many tokens to draft."""

    shortest: int
    longest: int
    drafts: int


def _try_lookup(lookup: Any, spec: LookupSpec, samples: Samples) -> Iterator[Any]:
    for vocabulary in (2, 6, 5000):
        history = samples.integers(vocabulary, 5, 1200)[:, :1100]
        for count in samples.token_counts(4):
            rows, newest = ((each * count)[:count] for each in ([4, 0, 2, 1], [1099, 0, 3, 40]))
            yield lookup(history, samples.tensor(rows), samples.tensor(newest), spec)


@op(LookupSpec, _try_lookup)
def lookup(
    history: Tensor, rows: Tensor, newest: Tensor, spec: LookupSpec
) -> tuple[Tensor, Tensor]:
    """Find an earlier place where `history[row, : newest + 1]` ended as it does now.

    The longest match wins, and of those the latest. Returns what followed it [rows, drafts],
    repeated if that runs out, and each row's number of drafts, which is 0 without a match.
    """
    tokens, newest = history[rows], newest[:, None].long()
    ends = torch.arange(tokens.shape[1], device=tokens.device)
    matching, lengths = ends < newest, torch.zeros_like(tokens)
    for back in range(spec.longest):
        wanted = tokens.gather(1, (newest - back).clamp(min=0))
        matching = matching & (ends >= back) & (tokens.roll(back, 1) == wanted)
        lengths += matching
    end = (lengths * len(ends) + ends).argmax(1, keepdim=True)
    found = lengths.gather(1, end) >= spec.shortest
    steps = torch.arange(spec.drafts, device=tokens.device) % (newest - end).clamp(min=1)
    drafts = tokens.gather(1, (end + 1 + steps) * found) * found
    return drafts, (found[:, 0] * spec.drafts).int()
