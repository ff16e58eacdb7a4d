"""The `compress` op, which pools each group of tokens into one entry of a compressed cache.

An entry is a softmax-weighted sum of its tokens' values, with a softmax for each channel. That is
computed online, so a request's state is a running maximum, denominator and sum, and not the tokens
of its unfinished group. Its slots are those of the other recurrent ops.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from core.attention.backend import AttentionBackend, Cache, CacheSpec
from core.attention.recurrent_trial import state_batch, state_steps
from core.ops import Op, Samples, Spec
from core.step.batch import Batch


class CompressSpec(Spec, frozen=True):
    """The spec of `compress`."""

    width: int
    ratio: int
    overlap: bool
    """Whether an entry also pools the group before its own. A token then has twice the channels:
    the first `width` go to the next group's entry, and the rest to its own."""
    cache: CacheSpec


def _steps(ratio: int) -> tuple[Any, ...]:
    """Chunks, decodes and drafts that each begin inside a group and pass its end."""
    long, short = (2 + 64 // ratio) * ratio - 1, 2 * ratio - 2
    every = range(1, 12)
    return (
        (
            (0, 1, {0: 1}),
            (0, long, {15: 2, ratio - 2: 3, long - 1: 4}),
            (0, short, {short - 1: 5}),
            (0, ratio, {ratio - 1: 10}),
        ),
        ((3, 1, {0: 6}), (4, ratio + 70, {40: 9, ratio + 69: 4}), (2, 3, {2: 11})),
        ((5, 3, {0: 7, 1: 8, 2: 5}), (0, 3, {})),
        (*((slot, 1, {0: slot}) for slot in every), *[(0, 1, {})] * 5),
        tuple((slot, ratio + 1, {}) for slot in every),  # which shows what each slot holds
    )


def _try_compress(
    backend: AttentionBackend, spec: CompressSpec, samples: Samples
) -> Iterator[Tensor]:
    channels, lengths = spec.width * (1 + spec.overlap), {0: 0}
    bias = samples.normal(spec.ratio, channels, dtype="float32")
    _, cache = next(state_steps(backend, samples))
    sized = [((4, 1, {0: 4}), *[(0, 1, {})] * (size - 1)) for size in samples.sizes]
    for step in (*_steps(spec.ratio), *sized):
        batch = state_batch(samples, step)
        positions = [lengths[slot] + i for slot, count, _ in step for i in range(count)]
        stored = zip(batch.slots.tolist(), positions, strict=True)
        lengths |= {slot: position + 1 for slot, position in stored if slot}
        values, logits = samples.normal(len(positions), 2 * channels).chunk(2, dim=1)
        logits[:, ::2] -= 120  # where a maximum that began at 0 would leave only zeros
        backend.prepare(batch := replace(batch, positions=samples.tensor(positions)))
        yield backend(batch, cache, values, logits, bias)


class ReferenceCompressor(AttentionBackend):
    """Softmax pooling of values [tokens, channels], by logits of that shape plus the row of an fp32
    bias [ratio, channels] for the token's place in its group.

    Returns [tokens, width]: the entry at each token that completes one, and zeros elsewhere.
    """

    spec: CompressSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        (values, logits, bias), ratio, width = inputs, self.spec.ratio, self.spec.width
        out, states = values.new_zeros(len(values), width), cache.tensors["state"]
        logits = logits + bias[batch.positions % ratio]
        # Each is [tokens, the entries that a token joins, width], with its own entry last.
        values, logits = (x.float().unflatten(1, (-1, width)) for x in (values, logits))
        positions, slots = batch.positions.tolist(), batch.slots.tolist()
        assert batch.initial_slots is not None
        initial = states[batch.initial_slots].view(len(batch.rows), 3, -1, width)
        for state, span in zip(initial, pairwise(batch.query_starts.tolist()), strict=True):
            for token in range(*span):
                state = _absorb(state, values[token], logits[token])
                if (positions[token] + 1) % ratio == 0:
                    out[token] = state[2, -1] / state[1, -1]
                    state = torch.cat([torch.zeros_like(state[:, :1]), state[:, :-1]], dim=1)
                if slots[token]:
                    states[slots[token]] = state.view_as(states[0])
        return out


def _absorb(state: Tensor, values: Tensor, logits: Tensor) -> Tensor:
    """One step of an online softmax. A state whose denominator is 0 is empty."""
    largest, denominator, total = state
    largest = largest.where(denominator > 0, logits)
    top = largest.maximum(logits)
    kept, weight = (largest - top).exp(), (logits - top).exp()
    return torch.stack([top, denominator * kept + weight, total * kept + values * weight])


compress = Op(
    "compress",
    ReferenceCompressor,
    CompressSpec,
    _try_compress,
    path="core.attention:compress",
    heavy=True,
    stateful=True,
    capturable=False,
)
