"""What the executor sends to each rank's model runner for a step, and what comes back."""

from array import array
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from torch import Tensor

from core.messages import TokenLogprobs
from core.platforms.stream import Tensors
from core.step.schedule import GrammarMasks, SchedulerOutput, StepResult

_LOGPROB_FIELDS = TokenLogprobs.__struct_fields__

WorkerOutput = dict[str, list[Any]]
"""A step's result tensors by name, copied to the host as lists."""


TokenSpan = tuple[int, int, int]
"""Some of a request's tokens: its row, the first one's position, and how many."""


class PaddedSize(Struct, frozen=True):
    """The size of a step with its padding, which the ranks of DP attention agree on."""

    tokens: int
    """The same on every rank if `decoding`, and otherwise this rank's own."""
    decoding: bool
    """Whether every request on every rank has one token."""
    sampled: int


class WorkerInput(Struct, frozen=True, tag=True):
    """The scheduler's output, with what the executor decided about the step."""

    scheduled: SchedulerOutput
    drafts_to_verify: int = 0
    """How many of each request's drafts run in this step."""
    drafts_to_propose: int = 0
    """How many the drafter makes for the next."""
    last_stage_tokens: list[list[int]] = []
    """For the pipeline stages before the last: its new tokens, from `RequestTable.export_rows`."""
    padded_size: PaddedSize | None = None
    catch_up: list[list[TokenSpan]] = []
    """Passes in which a draft model runs the tokens that it has missed."""
    skip_drafter: bool = False
    """Whether the draft model sits the step out, apart from those."""

    @property
    def samples_per_request(self) -> int:
        """A request samples after its newest token, and after each draft that it verifies."""
        return self.drafts_to_verify + 1


ToWorker = WorkerInput | GrammarMasks
"""A step in which any request has a grammar is followed by its masks."""


def name_logprobs(prefix: str, scores: Sequence[Tensor]) -> Tensors:
    """Name the results of the `logprobs` op, for `read_result` to find."""
    names = (f"{prefix} {field}" for field in _LOGPROB_FIELDS)
    return dict(zip(names, scores, strict=True))


def read_result(step: WorkerInput, output: WorkerOutput) -> StepResult:
    """Sort a step's output by request, as the scheduler takes it."""
    scheduled, per_request = step.scheduled, step.samples_per_request
    samples = output.get("samples", [])
    result = StepResult(dict(zip(scheduled.sampled, samples, strict=True)))
    if samples and len(samples[0]) > per_request:  # see `Sampler.sample_step`
        for index, tokens in result.tokens.items():
            matched, proposed = tokens[per_request:]
            del tokens[min(matched + 1, per_request) :]  # the others came after a wrong draft
            if step.drafts_to_verify:
                result.drafted[index] = min(proposed, step.drafts_to_verify)
    for sample_index, drafts in zip(
        scheduled.guided, output.get("guided drafts", ()), strict=False
    ):
        result.guided_drafts[scheduled.sampled[sample_index]] = drafts
    if wanted := scheduled.top_logprobs:
        top_counts = [top for top in wanted.values() for _ in range(per_request)]
        scores = _read_logprobs("sampled", output, top_counts)
        for n, sample_index in enumerate(wanted):
            result.logprobs[scheduled.sampled[sample_index]] = scores[
                n * per_request : (n + 1) * per_request
            ]
    if vectors := output.get("pooled"):
        result.pooled = [array("f", each).tobytes() for each in vectors]
    for span in scheduled.prompt_logprobs:
        prefix, top_counts = f"prompt {span.index}", [span.top] * span.count
        result.prompt_logprobs[span.index] = _read_logprobs(prefix, output, top_counts)
    return result


def _read_logprobs(
    prefix: str, output: WorkerOutput, top_counts: Sequence[int]
) -> list[TokenLogprobs]:
    columns = (output[f"{prefix} {field}"] for field in _LOGPROB_FIELDS)
    return [
        TokenLogprobs(logprob, rank, ids[:top], values[:top])
        for logprob, rank, ids, values, top in zip(*columns, top_counts, strict=True)
    ]
