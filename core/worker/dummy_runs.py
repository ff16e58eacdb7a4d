"""Made-up steps for before the first request. They have no pages, and so write the null page."""

from collections.abc import Iterator

from msgspec.structs import replace

from core.messages import Sampling
from core.step.schedule import Admission, PromptLogprobsSpan, SchedulerOutput
from core.worker.messages import WorkerInput

_EVERYTHING = Sampling(1, temperature=1, presence_penalty=1, logprobs=1)


def prompts(lengths: list[int], longest: int, lookahead: int, scored: int = 0) -> WorkerInput:
    """A step of whole prompts, sampled in the costliest way."""
    rows = list(range(len(lengths)))
    new = [Admission(row, [0] * n, n, 0, [], _EVERYTHING) for row, n in enumerate(lengths)]
    scorings = [PromptLogprobsSpan(0, 0, scored, 1)] if scored else []
    plan = SchedulerOutput(rows, lengths, rows, longest, new, scorings=scorings)
    return WorkerInput(plan, dict.fromkeys(rows, 1), 0, lookahead)


def every_size(rows: int, budget: int, max_len: int, lookahead: int) -> Iterator[WorkerInput]:
    """Decodes and prefills that double in size up to the limits, and then the largest of both.

    A kernel must not have a variant that serves only sizes between two of these.
    """
    rows = min(rows, budget)
    budget = min(budget, rows * max_len)
    longest = max_len + 1 + lookahead
    for count in _doubling(rows):
        yield prompts([1] * count, longest, lookahead)
    for tokens in _doubling(budget)[1:]:
        lengths = _spread(tokens, -(-tokens // max_len))
        yield prompts(lengths, longest, lookahead, scored=min(lengths[0], 256))
    yield prompts(_spread(budget, rows), longest, lookahead)
    if lookahead and (count := min(rows, budget // (lookahead + 1))):
        yield replace(prompts([1] * count, longest, lookahead), checked=lookahead)


def _doubling(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _spread(tokens: int, requests: int) -> list[int]:
    return [(tokens + i) // requests for i in reversed(range(requests))]
