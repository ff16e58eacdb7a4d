import torch
from torch import Tensor

from core.platforms import Stream
from core.platforms.stream import Tensors
from core.step.schedule import GrammarMasks, SchedulerOutput
from core.worker.graph_runner import GraphRunner
from core.worker.input_builder import SampledRequests
from core.worker.logits_processors import LogitsProcessors
from core.worker.messages import name_logprobs
from core.worker.request_table import RequestTable, upload_ints
from core.worker.sites import StepSites


class Sampler:
    """Samples a batch in which every request has its own parameters. None can affect another.

    It reads everything from fixed buffers, so one graph serves any requests. A step that needs
    logits processors or logprobs takes another graph, which is split to call them from Python.
    """

    def __init__(
        self, sites: StepSites, graph_runner: GraphRunner, stream: Stream, table: RequestTable
    ) -> None:
        self._sites, self._stream, self._table = sites, stream, table
        self._model = graph_runner.model
        self.processors = LogitsProcessors(sites, stream, table)
        self._process = graph_runner.outside(self._process_logits)
        self._top_logprobs: dict[int, int] = {}
        self._unprocessed: list[Tensor] = []  # the samples that want logprobs, and their logits
        self.plain = True
        """Whether the current step has neither processors nor logprobs."""

    def begin_step(self, scheduled: SchedulerOutput, masks: GrammarMasks) -> None:
        self._top_logprobs = scheduled.top_logprobs
        self.plain = not (self.processors.begin_step(scheduled, masks) or self._top_logprobs)

    def sample_step(self, hidden: Tensor, requests: SampledRequests, per_request: int) -> Tensor:
        """Sample after each request's newest token and each of its drafts, and update the table.

        Returns the tokens [requests, per_request]. With speculation, two more columns follow: how
        many of them equalled the request's drafts, and how many drafts it had.
        """
        table, (rows, indices, _, parameters) = self._table, requests
        positions = table.computed.index_select(0, rows)
        if per_request > 1:
            back = torch.arange(1 - per_request, 1, dtype=torch.int32, device=rows.device)
            rows, *repeated = (each.repeat_interleave(per_request) for each in (rows, *parameters))
            parameters, indices = tuple(repeated), (indices[:, None] + back).flatten()
            positions = (positions[:, None] + back).flatten().clamp(min=0)  # the null row has none
        logits = self._model.logits(hidden.index_select(0, indices)).float()
        tokens = self.sample(logits, rows, positions, parameters, per_request, drafting=False)
        result = tokens.view(-1, per_request)
        if table.lookahead:
            equal = result == table.tokens[rows, positions].view_as(result)
            result = torch.column_stack([result, *self._verify(requests, equal)])
        table.tokens[rows, positions] = tokens
        return result

    def _verify(self, requests: SampledRequests, equal: Tensor) -> tuple[Tensor, Tensor]:
        """Accept each request's drafts while they equal its samples, and roll back past the rest.

        The last sample is compared with a draft too, though that draft did not run. It tells the
        policy whether more drafts would have paid.
        """
        table, rows, verified = self._table, requests.rows, equal.shape[1] - 1
        proposed = table.draft_counts[rows]
        # The length of each request's leading run of matches, up to the drafts that it had.
        matched = equal.cumprod(1).sum(1).int().minimum(proposed)
        rejected = (verified - matched).clamp(min=0)
        table.computed[rows] = (table.computed[rows] - rejected).clamp(min=0)
        requests.last_accepted.copy_(requests.last_tokens - rejected)
        return matched, proposed

    def sample(
        self,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
        parameters: tuple[Tensor, ...],
        per_request: int = 1,
        drafting: bool = True,
    ) -> Tensor:
        """Sample the token at `positions` of each row. This may change `logits`."""
        if not self.plain:
            logits = logits.contiguous()
            self._process(logits, rows, positions, per_request, drafting)
        return self._sites.sample.run(logits, *parameters, positions)

    def _process_logits(
        self, logits: Tensor, rows: Tensor, positions: Tensor, per_request: int, drafting: bool
    ) -> None:
        if self._top_logprobs and not drafting:
            wanted = [n * per_request + i for n in self._top_logprobs for i in range(per_request)]
            index = upload_ints(self._stream, wanted)
            self._unprocessed = [index, logits.index_select(0, index)]
        self.processors.apply(logits, rows, positions, per_request, drafting)

    def logprobs(self, tokens: Tensor) -> Tensors:
        """Score the step's tokens [requests, per_request] by the model's own logits."""
        (index, logits), self._unprocessed = self._unprocessed, []
        top = max(self._top_logprobs.values())
        return name_logprobs(
            "sampled", self._sites.logprobs.run(logits, tokens.flatten()[index], top)
        )
