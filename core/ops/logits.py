"""Logits processors: the ops that change a request's logits before it samples.

Each is a pure function of the request's arguments and of its tokens before the position that is
sampled. It keeps no state, so it gives the same result for a draft, after a preemption or after a
crash. An op's docstring lists its arguments in order, as `core.messages.pack_arguments` lays them
out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.messages import ProcessorArguments, pack_arguments
from core.ops.op import Op, Samples, op
from core.ops.sampling import LogitsSpec, filtered_weights, uniform

_XTC_NOISE = 1 << 32  # added to the position, so that XTC's random number is not the sampler's


class LogitsRow(NamedTuple):
    """One row of logits, with what a processor may know about it, read into Python."""

    logits: Tensor
    tokens: list[int]
    """The prompt and the output so far."""
    prompt_len: int
    seed: int
    ints: list[int]
    """The request's arguments, read as integers."""
    floats: list[float]
    """The same arguments, read as floats."""

    def lists(self, at: int) -> list[list[int]]:
        """Return the list of lists that begins at argument `at`."""
        offsets = self.ints[at + 1 : at + 2 + self.ints[at]]
        return [self.ints[start:end] for start, end in pairwise(offsets)]


@dataclass(frozen=True, slots=True)
class LogitsBatch:
    """The rows of logits that a processor applies to. Every tensor is on the device, and all but
    `seeds` are int32."""

    indices: Tensor  # [samples], which rows of the logits
    rows: Tensor  # [samples], the request's row of `history` and `seeds`
    prompt_lens: Tensor  # [samples]
    starts: Tensor  # [samples], where its arguments begin
    ends: Tensor  # [samples]
    arguments: Tensor  # [words], in which a float is its fp32 bits
    positions: Tensor  # [rows of logits], how many tokens come before the one that is sampled
    history: Tensor  # [requests, tokens]
    seeds: Tensor  # [requests]

    def each(self, logits: Tensor) -> Iterator[LogitsRow]:
        """Yield every sample, for a reference that loops in Python. This waits for the device."""
        columns = (self.indices, self.rows, self.prompt_lens, self.starts, self.ends)
        for index, row, prompt_len, start, end in torch.stack(columns, 1).tolist():
            tokens, words = self.history[row, : self.positions[index]], self.arguments[start:end]
            arguments = words.tolist(), words.view(torch.float32).tolist()
            yield LogitsRow(
                logits[index], tokens.tolist(), prompt_len, int(self.seeds[row]), *arguments
            )


def logits_processor(
    examples: Callable[[int], Sequence[ProcessorArguments]],
) -> Callable[[Callable[[Tensor, LogitsBatch], None]], Op]:
    """Make an op of a function that changes fp32 logits [rows, vocabulary] in place.

    Given the vocabulary's size, `examples` returns arguments for the trial of its kernels. They are
    applied to histories that are mostly of the tokens 0 to 5.
    """

    def trial(process: Any, spec: LogitsSpec, samples: Samples) -> Iterator[Tensor]:
        size = spec.vocabulary
        history = torch.stack([samples.integers(min(size, n), 1200) for n in (2, 3, 6, 200)])
        # Each is a row, its prompt's length, and the position.
        places = [(0, 9, 1100), (1, 1, 1), (1, 30, 33), (2, 20, 150), (2, 3, 21), (3, 50, 1090)]
        packed = [np.frombuffer(pack_arguments(each), np.int32) for each in examples(size)]
        spans = pairwise([0, *accumulate(map(len, packed))])
        lines = [(*place, *span) for span, place in product(spans, places)]
        rows, prompt_lens, positions, starts, ends = samples.tensor(np.transpose(lines).tolist())
        logits = samples.normal(len(lines) + 1, size)
        likely = logits[:, :: -(-size // 40)]
        likely.mul_(0.5).add_(25)
        batch = LogitsBatch(
            *(samples.tensor(range(1, len(logits))), rows, prompt_lens, starts, ends),
            samples.tensor(np.concatenate(packed).tolist()),
            torch.cat([positions[:1], positions]),  # the first row must be left alone
            history[:, :1100],
            samples.tensor([-7 << 40, 1, 2, 3], torch.int64),
        )
        process(logits, batch)
        yield logits.clamp(min=-100)  # infinities cannot be compared

    return op(LogitsSpec, trial, capturable=False)


@logits_processor(lambda size: [[2, 5, 0, size - 1, 1.5, -3.0, 0, 1], [0, 900, *range(size)]])
def bias_logits(logits: Tensor, batch: LogitsBatch) -> None:
    """Apply `logit_bias` and `min_tokens`.

    Arguments: the number of biases, `min_tokens`, the biased tokens, their amounts, and the stop
    tokens.
    """
    for row in batch.each(logits):
        count, min_tokens, *rest = row.ints
        row.logits[rest[:count]] += row.logits.new_tensor(row.floats[2 + count : 2 + 2 * count])
        if len(row.tokens) - row.prompt_len < min_tokens:
            row.logits[rest[2 * count :]] = -torch.inf


@logits_processor(lambda size: [np.random.default_rng(n).bytes(-(-size // 8)) for n in range(2)])
def mask_logits(logits: Tensor, batch: LogitsBatch) -> None:
    """Keep only the allowed tokens. Arguments: a bit for each token, with the lowest id first."""
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    words = batch.arguments[batch.starts[:, None] + (tokens >> 5)]
    allowed = (words >> (tokens & 31)) & 1 == 1
    logits[batch.indices] = logits[batch.indices].where(allowed, -torch.inf)


def _sequences(size: int) -> list[ProcessorArguments]:
    every = [[*prefix, n % size] for n, prefix in enumerate(product(range(3), repeat=5))]
    return [[[[size - 1], [0, 1], [1, 0], [2, 1, 2]]], [every * 2]]


@logits_processor(_sequences)
def ban_sequences(logits: Tensor, batch: LogitsBatch) -> None:
    """Ban the last token of each sequence whose other tokens end the output.

    Arguments: a list of the sequences.
    """
    for row in batch.each(logits):
        output = row.tokens[row.prompt_len :]
        for *prefix, last in row.lists(0):
            if not prefix or output[-len(prefix) :] == prefix:
                row.logits[last] = -torch.inf


def _dry_examples(size: int) -> list[ProcessorArguments]:
    controls = [(0, 12, 2, 8, 8, ()), (40, 5, 1, 3, 99, (4, 5)), (0, 40, 0, 20, 4, (2,))]
    return [
        [*rest, *(0.5 * length for length in range(rest[1] + 2)), *breakers]
        for *rest, breakers in controls
    ]


@logits_processor(_dry_examples)
def penalize_repeats(logits: Tensor, batch: LogitsBatch) -> None:
    """Apply DRY: penalise each token that followed an earlier run of the tokens that end the text.

    Arguments: `dry_range`, `dry_max_ngram`, `dry_allowed_length`, `dry_max_occurrences`,
    `dry_early_exit_match_len`, the penalty for each length from 0 to `dry_max_ngram` + 1, and the
    breakers.
    """
    for row in batch.each(logits):
        window, max_ngram, allowed_length, max_occurrences, early_exit = row.ints[:5]
        penalties, breakers = row.floats[5:], set(row.ints[7 + max_ngram :])
        tokens = row.tokens[-window:][::-1]  # the newest comes first
        tail = tokens[: max_ngram + 1]
        longest = next((n for n, token in enumerate(tail) if token in breakers), len(tail))
        if min(longest, len(tail) - 1) <= allowed_length:
            continue
        lengths: dict[int, int] = {}
        for at in [n for n, token in enumerate(tokens) if n and token == tail[0]][:max_occurrences]:
            earlier = tokens[at : at + longest]
            length = next((n for n, token in enumerate(earlier) if token != tail[n]), len(earlier))
            if length > 1:
                lengths[tokens[at - 1]] = max(length, lengths.get(tokens[at - 1], 0))
                if length >= early_exit:
                    break
        for token, length in lengths.items():
            row.logits[token] -= penalties[length]


def _markers(size: int) -> list[ProcessorArguments]:
    never = [size - 1]
    return [
        [2, 0, [never]],
        [0, 0, [[5, 4]]],
        [10, 1, [[1], [0, 2, 3], [1, 4, 5], never]],
        [3, 2, [[1, 0], [2], [7 % size]]],
    ]


@logits_processor(_markers)
def limit_thinking(logits: Tensor, batch: LogitsBatch) -> None:
    """Once the reasoning has used its budget, force the next token of the marker that ends it.

    Arguments: the budget, the length of the start marker, and a list of the tokens of both markers.
    The length is 0 if the prompt began the reasoning. Each token is a list of alternatives, and the
    first is the one to force. It is not forced while an earlier processor bans it, as a grammar
    does in the middle of a character.
    """

    def matches(tokens: list[int], marker: list[list[int]]) -> bool:
        return len(tokens) == len(marker) and all(map(list.__contains__, marker, tokens))

    def after(tokens: list[int], marker: list[list[int]]) -> list[int] | None:
        ends = range(len(marker), len(tokens) + 1)
        return next(
            (tokens[n:] for n in ends if matches(tokens[n - len(marker) : n], marker)), None
        )

    for row in batch.each(logits):
        (budget, start_len), markers = row.ints[:2], row.lists(2)
        thoughts, end = (
            after(row.tokens[row.prompt_len :], markers[:start_len]),
            markers[start_len:],
        )
        if thoughts is None or len(thoughts) < budget or after(thoughts, end) is not None:
            continue
        written = max(n for n in range(len(end)) if not n or matches(thoughts[-n:], end[:n]))
        token = end[written][0]
        if (logit := float(row.logits[token])) > -torch.inf:
            row.logits.fill_(-torch.inf)[token] = logit


def _xtc_examples(size: int) -> list[ProcessorArguments]:
    return [
        [0.03, 1.0, 1.0, 0.0, 1.0, 0.0],
        [0.1, 0.5, 0.7, 8.0, 1.0, 0.0],
        [0.06, 0.9, 1.2, 0.0, 0.6, 0.2],
    ]


@logits_processor(_xtc_examples)
def exclude_top_choices(logits: Tensor, batch: LogitsBatch) -> None:
    """Apply the sampler's filters and then, by chance, XTC: of the tokens whose probability reaches
    the threshold, keep only the least likely.

    Arguments, all floats: the threshold, the chance, the temperature, `top_k`, `top_p` and `min_p`.
    """
    for row in batch.each(logits):
        threshold, chance, *controls = row.floats
        weights = filtered_weights(row.logits[None], *row.logits.new_tensor(controls)[:, None])[0]
        if controls[1:] != [0, 1, 0]:
            row.logits.masked_fill_(weights == 0, -torch.inf)
        if uniform(torch.tensor(row.seed), torch.tensor(len(row.tokens) + _XTC_NOISE)) < chance:
            least = row.logits.where(weights >= threshold * weights.sum(), torch.inf).min()
            row.logits.masked_fill_(row.logits > least, -torch.inf)
