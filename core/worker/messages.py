"""A step's results: named tensors on the device, and then lists on the host."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor

from core.messages import TokenLogprobs
from core.platforms.stream import Tensors
from core.step.schedule import SchedulerOutput, StepResult

_FIELDS = TokenLogprobs.__struct_fields__


WorkerOutput = dict[str, list[Any]]
"""A step's tensors, as lists."""


class DPBatchSize(Struct, frozen=True):
    """The size that the lanes have agreed on for a step."""

    tokens: int
    decoding: bool
    sampled: int


class WorkerInput(Struct, frozen=True):
    """A plan, with what its leader decided about it."""

    plan: SchedulerOutput
    tops: dict[int, int]
    """For the sampled entries that want logprobs, by their order: how many alternatives."""
    checked: int = 0
    proposed: int = 0
    """How many drafts of each request it runs, and how many it makes for the next step."""
    news: list[list[int]] = []
    """For the stages before the last, from `Rows.news`."""
    common: DPBatchSize | None = None

    @property
    def width(self) -> int:
        """How many tokens each sampled entry draws."""
        return self.checked + 1


def name_logprobs(prefix: str, scores: Sequence[Tensor]) -> Tensors:
    return {f"{prefix} {field}": tensor for field, tensor in zip(_FIELDS, scores, strict=True)}


def _logprobs(prefix: str, outcome: WorkerOutput, tops: Sequence[int]) -> list[TokenLogprobs]:
    columns = (outcome[f"{prefix} {field}"] for field in _FIELDS)
    return [
        TokenLogprobs(logprob, rank, ids[:top], values[:top])
        for logprob, rank, ids, values, top in zip(*columns, tops, strict=True)
    ]


def read_result(job: WorkerInput, outcome: WorkerOutput) -> StepResult:
    plan, width = job.plan, job.width
    tokens = outcome["tokens"] if plan.sampled else []
    result = StepResult(dict(zip(plan.sampled, tokens, strict=True)))
    if job.checked and plan.sampled:
        streaks, offers = outcome["streaks"], outcome["offered"]
        for entry, streak, offered in zip(plan.sampled, streaks, offers, strict=True):
            del result.tokens[entry][streak + 1 :]  # what follows a wrong draft is worthless
            result.drafted[entry] = min(offered, job.checked)
    if job.tops:
        scores = _logprobs(
            "sampled", outcome, [top for top in job.tops.values() for _ in range(width)]
        )
        for n, i in enumerate(job.tops):
            result.logprobs[plan.sampled[i]] = scores[n * width : (n + 1) * width]
    for each in plan.scorings:
        prefix = f"prompt {each.entry}"
        result.prompt_logprobs[each.entry] = _logprobs(prefix, outcome, [each.top] * each.count)
    return result
