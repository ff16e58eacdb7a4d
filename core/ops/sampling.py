"""The ops on fp32 logits [rows, vocabulary]. Every other tensor has one entry per row."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op


class LogitsSpec(Spec, frozen=True):
    """The spec of `penalize`, `sample`, `logprobs` and the logits processors."""

    vocabulary: int


def _logits(spec: LogitsSpec, samples: Samples, rows: int) -> Tensor:
    """A few likely tokens above a long tail, as a model gives."""
    likely = samples.integers(spec.vocabulary, rows, 40).long()
    return samples.normal(rows, spec.vocabulary).scatter_add(
        1, likely, samples.normal(rows, 40, std=0.5) + 25
    )


def _try_penalize(penalize: Any, spec: LogitsSpec, samples: Samples) -> Iterator[Tensor]:
    history = samples.integers(min(spec.vocabulary, 300), 4, 1200)[:, :1100]
    indices = samples.tensor([[2, 0, 3], [5, 400, 1], [1100, 700, 1]])
    strengths = samples.tensor([[1.3, 1, 0.8], [0.5, 0, -1], [0.25, 0, 2]], torch.float32)
    for rows in samples.token_counts(3):
        logits = _logits(spec, samples, rows)
        penalize(logits, history, *(each.repeat(rows)[:rows] for each in (*indices, *strengths)))
        yield logits


@op(LogitsSpec, _try_penalize)
def penalize(
    logits: Tensor,
    history: Tensor,
    rows: Tensor,
    prompt_lens: Tensor,
    positions: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
) -> None:
    """Penalise, in place, the tokens of `history[row, :position]`.

    The repetition penalty counts the prompt too; the other two count only the output.
    """
    tokens = history[rows].long()
    at = torch.arange(tokens.shape[1], device=tokens.device)
    before = at < positions[:, None]
    generated = before & (at >= prompt_lens[:, None])
    seen = torch.zeros_like(logits).scatter_add_(1, tokens, before.float()) > 0
    counts = torch.zeros_like(logits).scatter_add_(1, tokens, generated.float())
    factor = torch.where(seen, repetition[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / factor, logits * factor))
    logits -= frequency[:, None] * counts + presence[:, None] * (counts > 0)


def uniform(keys: Tensor, positions: Tensor) -> Tensor:
    """The `position`-th number of splitmix64 seeded with `key`, as fp64 in [0, 1).

    A pure function, so a request's noise is the same in any batch and after any preemption.
    """

    def shift(z: Tensor, bits: int) -> Tensor:  # torch has only the signed shift
        return (z >> bits) & ((1 << (64 - bits)) - 1)

    z = keys + positions.long() * (0x9E3779B97F4A7C15 - (1 << 64))
    z = (z ^ shift(z, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    z = (z ^ shift(z, 27)) * (0x94D049BB133111EB - (1 << 64))
    return shift(z ^ shift(z, 31), 11).double() * 2.0**-53


def _try_sample(sample: Any, spec: LogitsSpec, samples: Samples) -> Iterator[Tensor]:
    temperature = [0, 1, 0.6, 1, 1.2, 1, 0.9, 1]
    top_k = [0, 0, 0, 5, 0, 0, 12, 1]
    top_p = [1, 1, 1, 1, 0.5, 1, 0.7, 1]
    min_p = [0, 0, 0, 0, 0, 0.4, 0.05, 0]
    for rows in samples.token_counts(24):
        cycled = [(values * rows)[:rows] for values in (temperature, top_k, top_p, min_p)]
        controls = samples.tensor(cycled, torch.float32)
        keys = (samples.integers(1 << 30, rows).long() - (1 << 29)) << 34
        yield sample(_logits(spec, samples, rows), *controls, keys, samples.integers(9999, rows))


@op(LogitsSpec, _try_sample)
def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keys: Tensor,
    positions: Tensor,
) -> Tensor:
    """Draw one int32 token per row. Temperature 0 is greedy, and top_k 0 keeps all.

    `keys` are the rows' seeds.

    The filters apply in the order min_p, top_k, top_p, and each keeps ties with its last token.
    The draw inverts the cumulative distribution, taken in vocabulary order.
    """
    cumulative = filtered_weights(logits, temperature, top_k, top_p, min_p).cumsum(-1)
    target = uniform(keys, positions)[:, None] * cumulative[:, -1:]
    drawn = (cumulative[:, :-1] <= target).sum(-1)
    return drawn.where(temperature > 0, logits.argmax(-1)).int()


def filtered_weights(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Unnormalised fp64 probabilities, which are 0 for the tokens that the filters drop."""
    peak = logits.amax(dim=-1, keepdim=True)
    weights = ((logits - peak) / temperature.where(temperature > 0, 1)[:, None]).exp().double()
    weights = weights.nan_to_num(0) * (weights >= min_p[:, None])

    ordered = weights.sort(descending=True).values
    kth = top_k.where(top_k > 0, torch.inf).clamp(max=logits.shape[1]).long() - 1
    ordered = ordered * (ordered >= ordered.gather(1, kth[:, None]))
    mass = ordered.cumsum(-1)
    last = (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
    return weights * (weights >= ordered.gather(1, last))


def _try_logprobs(logprobs: Any, spec: LogitsSpec, samples: Samples) -> Iterator[Any]:
    for rows in samples.token_counts(3):
        for top in (0, min(5, spec.vocabulary)):
            logits = _logits(spec, samples, rows)
            yield logprobs(logits, samples.integers(spec.vocabulary, rows), top)


@op(LogitsSpec, _try_logprobs)
def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's logprob and rank from 1, then the `top` likeliest ids and their logprobs."""
    values = logits.log_softmax(-1)
    index = tokens[:, None].long()
    ranks = (logits > logits.gather(1, index)).sum(-1) + 1
    top_ids = logits.topk(top).indices
    return values.gather(1, index)[:, 0], ranks.int(), top_ids.int(), values.gather(1, top_ids)
