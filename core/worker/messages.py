"""What the executor sends to each rank's model runner for a step, and what comes back."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor

from core.messages import TokenLogprobs
from core.platforms.stream import Tensors
from core.step.schedule import SchedulerOutput, StepResult

_LOGPROB_FIELDS = TokenLogprobs.__struct_fields__

WorkerOutput = dict[str, list[Any]]
"""A step's result tensors by name, copied to the host as lists."""


class DPBatchSize(Struct, frozen=True):
    """The size that all DP ranks pad a step to, since they meet in every layer of experts."""

    tokens: int
    decoding: bool
    """Whether every request on every rank has one token."""
    sampled: int


class WorkerInput(Struct, frozen=True):
    """The scheduler's output, with what the executor decided about the step."""

    scheduled: SchedulerOutput
    drafts_to_verify: int = 0
    """How many of each request's drafts run in this step."""
    drafts_to_propose: int = 0
    """How many the drafter makes for the next."""
    fed_back: list[list[int]] = []
    """For the pipeline stages before the last: its new tokens, from `RequestTable.export_rows`."""
    dp_size: DPBatchSize | None = None

    @property
    def samples_per_request(self) -> int:
        return self.drafts_to_verify + 1


def name_logprobs(prefix: str, scores: Sequence[Tensor]) -> Tensors:
    """Name the results of the `logprobs` op, for `read_result` to find."""
    names = (f"{prefix} {field}" for field in _LOGPROB_FIELDS)
    return dict(zip(names, scores, strict=True))


def read_result(step: WorkerInput, output: WorkerOutput) -> StepResult:
    """Sort a step's output by request, as the scheduler takes it."""
    scheduled, width = step.scheduled, step.samples_per_request
    tokens = output["tokens"] if scheduled.sampled else []
    result = StepResult(dict(zip(scheduled.sampled, tokens, strict=True)))
    if step.drafts_to_verify and scheduled.sampled:
        counts = zip(scheduled.sampled, output["matched"], output["proposed"], strict=True)
        for index, matched, proposed in counts:
            del result.tokens[index][matched + 1 :]  # these were sampled after a wrong draft
            result.drafted[index] = min(proposed, step.drafts_to_verify)
    if wanted := scheduled.top_logprobs:
        tops = [top for top in wanted.values() for _ in range(width)]
        scores = _read_logprobs("sampled", output, tops)
        for n, place in enumerate(wanted):
            result.logprobs[scheduled.sampled[place]] = scores[n * width : (n + 1) * width]
    for span in scheduled.prompt_logprobs:
        prefix, tops = f"prompt {span.index}", [span.top] * span.count
        result.prompt_logprobs[span.index] = _read_logprobs(prefix, output, tops)
    return result


def _read_logprobs(prefix: str, output: WorkerOutput, tops: Sequence[int]) -> list[TokenLogprobs]:
    columns = (output[f"{prefix} {field}"] for field in _LOGPROB_FIELDS)
    return [
        TokenLogprobs(logprob, rank, ids[:top], values[:top])
        for logprob, rank, ids, values, top in zip(*columns, tops, strict=True)
    ]
