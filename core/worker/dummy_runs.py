"""Made-up steps for profiling and warm-up. They have no pages, and so write to the null page."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from core.messages import Sampling
from core.step.lookahead import decode_tokens
from core.step.schedule import Admission, PromptLogprobsSpan, SchedulerOutput
from core.worker.input_builder import DecodeShape
from core.worker.messages import PaddedSize, WorkerInput

_COSTLIEST = Sampling(1, temperature=1, presence_penalty=1, logprobs=1)


def padding(
    null_row: int, shape: DecodeShape | int, draft_counts: Sequence[int]
) -> list[WorkerInput]:
    """Steps of one shape that are all padding, which between them take each of its graphs.

    Steps with prefills sample and draft with the graphs of decodes, so theirs have no variants.
    """
    if isinstance(shape, int):
        return [WorkerInput(SchedulerOutput(), padded_size=PaddedSize(shape, False, 0))]
    requests, width = shape
    plain = SchedulerOutput([null_row] * requests, [1] * requests, list(range(requests)))
    return [
        WorkerInput(scheduled, width - 1, count)
        for count in (draft_counts if width == 1 else draft_counts[:1])
        for scheduled in (plain, replace(plain, top_logprobs={0: 0}))
    ]


def prompts(
    lengths: list[int], max_len: int, lookahead: int, prompt_logprobs: int = 0
) -> WorkerInput:
    """A step of whole prompts, sampled in the costliest way, as if any could be `max_len` long.

    The first `prompt_logprobs` tokens get prompt logprobs.
    """
    rows = list(range(len(lengths)))
    scheduled = SchedulerOutput(
        rows=rows,
        token_counts=lengths,
        sampled=rows,
        max_seq_len=max_len + decode_tokens(lookahead),
        admissions=[Admission(row, [0] * n, n, 0, [], _COSTLIEST) for row, n in enumerate(lengths)],
        prompt_logprobs=[PromptLogprobsSpan(0, 0, prompt_logprobs, 1)] if prompt_logprobs else [],
        top_logprobs=dict.fromkeys(rows, 1),
    )
    return WorkerInput(scheduled, drafts_to_propose=lookahead)


def every_size(
    max_requests: int, token_budget: int, max_len: int, lookahead: int
) -> Iterator[WorkerInput]:
    """Decodes and prefills that double in size up to the limits, and then the largest of both.

    These sizes must reach every compiled variant of a kernel, or a request would wait for it.
    """
    max_requests = min(max_requests, token_budget)
    token_budget = min(token_budget, max_requests * max_len)
    for count in _doubling(max_requests):
        yield prompts([1] * count, max_len, lookahead)
    for tokens in _doubling(token_budget)[1:]:
        lengths = _spread(tokens, -(-tokens // max_len))
        yield prompts(lengths, max_len, lookahead, prompt_logprobs=min(lengths[0], 256))
    yield prompts(_spread(token_budget, max_requests), max_len, lookahead)
    if lookahead and (count := min(max_requests, token_budget // decode_tokens(lookahead))):
        yield replace(prompts([1] * count, max_len, lookahead), drafts_to_verify=lookahead)


def _doubling(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _spread(tokens: int, requests: int) -> list[int]:
    return [(tokens + i) // requests for i in reversed(range(requests))]
