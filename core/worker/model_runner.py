from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from core.ipc import heartbeat
from core.layers.lora import LoraLayers
from core.layers.vision import find_tower
from core.platforms import Pending, Platform
from core.platforms.stream import Tensors
from core.step.batch import Batch
from core.step.cache_group import CacheGroup
from core.step.schedule import GrammarMasks, PromptLogprobsSpan, SchedulerOutput
from core.worker import dummy_runs
from core.worker.adapter_table import AdapterTable, NoAdapters
from core.worker.graph_runner import GraphRunner
from core.worker.images import ImageInputs
from core.worker.input_builder import DecodeShape, InputBuilder, StepInputs
from core.worker.messages import PaddedSize, WorkerInput, WorkerOutput, name_logprobs
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler
from core.worker.sites import StepSites
from core.worker.speculation.drafter import Drafter
from core.worker.speculation.runner import DraftRunner

PROMPT_LOGPROBS_CHUNK = 128
"""Prompt logprobs are computed this many positions at a time, to bound the logits' memory."""

_NO_MASKS = GrammarMasks({})


class ModelRunner:
    """Runs steps on one device: prepares the inputs, runs the model, samples, and drafts.

    All of it is queued on the platform's stream, and waits for no tensor's value except in a
    prefill under DP attention. On a GPU, a decode step is one upload, a graph for each of those
    parts, and one download.
    """

    def __init__(
        self,
        platform: Platform,
        graph_runner: GraphRunner,
        sites: StepSites,
        drafter: Drafter | None,
        *,
        groups: Sequence[CacheGroup],
        max_requests: int,
        max_model_len: int,
        token_budget: int,
        lora: LoraLayers | None = None,
    ) -> None:
        self.is_last_stage = graph_runner.last_stage
        """Only the last pipeline stage samples."""
        self.graph_runner = graph_runner
        self._platform, self._logprobs, self._drafter = platform, sites.logprobs, drafter
        self._token_budget = token_budget
        self._has_state = any(group.kind == "state" for group in groups)
        self.stream = stream = platform.stream()
        self._table = table = RequestTable(
            platform,
            stream,
            max_requests=max_requests,
            max_model_len=max_model_len,
            lookahead=drafter.max_drafts if drafter else 0,
            cache_groups=len(groups),
        )
        tower = find_tower(graph_runner.model)
        self._images = tower and ImageInputs(tower, platform, stream, max_requests + 1)
        rope = self._images.fill_rope_positions if self._images else None
        self._inputs = InputBuilder(sites, table, platform, stream, groups, token_budget, rope)
        self.adapters = NoAdapters()
        if lora is not None and platform.settings.enable_lora:
            self.adapters = AdapterTable(lora, platform, stream, table, token_budget)
        self._sampler = Sampler(sites, graph_runner, stream, table)
        self._sampling_graphs = graph_runner.graph_set("sampling")
        self._single_decode_graphs = graph_runner.graph_set("the LM head")
        tools = (graph_runner, table, self._inputs, self._sampler)
        self._drafting = DraftRunner(drafter, *tools) if drafter else None

    def submit(
        self, step: WorkerInput, grammar_masks: Callable[[], GrammarMasks]
    ) -> Callable[[], WorkerOutput]:
        """Queue a step. The function returned waits for its output.

        If a request has a grammar, `grammar_masks` is called once the forward pass is queued. The
        device is then busy for as long as that call may wait.
        """
        if step.scheduled.guided:
            queued = self._submit_in_halves(step, grammar_masks)
        else:
            queued = [self.stream.submit(partial(self._execute, step))]

        def wait() -> WorkerOutput:
            *_, tensors = [pending.result() for pending in queued]
            heartbeat.tick()
            return {name: tensor.tolist() for name, tensor in tensors.items()}

        return wait

    def run_on_stream(self, work: Callable[[], Tensors | None]) -> None:
        """Do other work than a step's, after all that is queued, and wait for it."""
        self.stream.submit(lambda: work() or {}).result()
        heartbeat.tick()

    def close(self) -> None:
        self.stream.close()

    def _submit_in_halves(
        self, step: WorkerInput, grammar_masks: Callable[[], GrammarMasks]
    ) -> list[Pending]:
        forwarded: list[tuple[StepInputs, Tensor]] = []

        def forward() -> Tensors:
            forwarded.append(self._forward(step))
            return {}

        first = self.stream.submit(forward)
        masks = grammar_masks()
        return [first, self.stream.submit(lambda: self._finish(step, *forwarded.pop(), masks))]

    def _execute(self, step: WorkerInput) -> Tensors:
        if self._single_decode_graphs and self._is_plain_single_decode(step.scheduled):
            return self._single_decode(step)
        return self._finish(step, *self._forward(step), _NO_MASKS)

    def _is_plain_single_decode(self, scheduled: SchedulerOutput) -> bool:
        """Whether a step is one running request's decode, with no logits processor or logprobs."""
        prompt_work = scheduled.admissions or scheduled.image_chunks or scheduled.prompt_logprobs
        if prompt_work or scheduled.token_counts != [1] or not scheduled.sampled:
            return False
        self._sampler.begin_step(scheduled, _NO_MASKS)
        return self._sampler.plain

    @torch.no_grad()
    def _single_decode(self, step: WorkerInput) -> Tensors:
        """Run the model, the LM head and sampling as one graph, for a batch of one on the CPU.

        Reading the weights evicts Python's code from the processor's caches. Returning to Python
        between those parts would cost a small model about 5% of its step.
        """
        runner = self.graph_runner
        with self.adapters.for_step(step):
            inputs = self._prepare_inputs(step)
            inputs.fill()
            runner.prepare(inputs.batch)
            requests = self._inputs.sampled(1)
            samples = self._single_decode_graphs.run(
                inputs.shape,
                lambda: self._sampler.sample_step(runner.model(inputs.batch), requests, 1),
            )
        return {"samples": samples.clone()}  # the next replay may start before the engine reads it

    @torch.no_grad()
    def _forward(self, step: WorkerInput) -> tuple[StepInputs, Tensor]:
        """The first half of a step: update the table, build the batch, and run the model."""
        if step.last_stage_tokens and not self.is_last_stage:
            self._table.import_rows(step.last_stage_tokens)
        self._table.update(step.scheduled)
        with self.adapters.for_step(step):
            inputs = self._prepare_inputs(step)
            if self._images:
                inputs = self._images.add_to(inputs, step.scheduled)
            self.graph_runner.set_ragged(step.padded_size is not None and not inputs.decoding)
            return inputs, self.graph_runner.forward(inputs)

    @torch.no_grad()
    def _finish(
        self, step: WorkerInput, inputs: StepInputs, hidden: Tensor, masks: GrammarMasks
    ) -> Tensors:
        """The second half: sample, score the prompts, and draft."""
        scheduled = step.scheduled
        if not self.is_last_stage:
            return {}
        results: Tensors = {}
        size, graphs = self._sampling_size(step, inputs)
        self._sampler.begin_step(scheduled, masks)
        if size:
            with self.adapters.for_samples():
                results |= self._sample(step, hidden, size, graphs)
        if scheduled.prompt_logprobs:
            starts = [0, *accumulate(scheduled.token_counts)]
            for span in scheduled.prompt_logprobs:
                row, start = scheduled.rows[span.index], starts[span.index]
                with self.adapters.for_request(start):
                    results |= self._prompt_logprobs(span, row, start, inputs.batch, hidden)
        if self._drafting:
            self._drafting.run(step, inputs, hidden, size, graphs)
            if scheduled.guided:  # their next masks depend on their drafts
                exported = self._export(scheduled, scheduled.guided)
                results["guided drafts"] = exported[:, -self._table.lookahead :]
        if self.graph_runner.pipelined and scheduled.sampled:
            results["last stage tokens"] = self._export(scheduled, range(len(scheduled.sampled)))
        return results

    def _prepare_inputs(self, step: WorkerInput) -> StepInputs:
        """Upload the step, padded with the null row to the size of a graph if there is one."""
        scheduled, runner = step.scheduled, self.graph_runner
        tokens = sum(scheduled.token_counts)
        if scheduled.image_chunks:
            return self._inputs.mixed(scheduled, tokens, graph=False)
        size = step.padded_size or PaddedSize(tokens, tokens == len(scheduled.rows), 0)
        if not size.decoding:
            padded = runner.padded_tokens(size.tokens)
            return self._inputs.mixed(scheduled, padded or size.tokens, graph=bool(padded))

        padded = runner.padded_size(size.tokens)
        shape = (padded or size.tokens, step.samples_per_request)
        if self._has_state and padded and runner.will_capture(shape) and not runner.whole_steps:
            # Capturing may repeat the forward pass, which would update a request's state twice.
            empty = self._inputs.decode(SchedulerOutput(), shape, graph=True, whole_steps=False)
            runner.run_model(empty)
        return self._inputs.decode(scheduled, shape, bool(padded), runner.whole_steps)

    def _sampling_size(self, step: WorkerInput, inputs: StepInputs) -> tuple[int, bool]:
        """How many requests sample, with their padding, and whether they do so in graphs."""
        size = len(step.scheduled.sampled)
        if step.padded_size and self._drafter and self._drafter.has_cache:
            size = step.padded_size.sampled  # its MoE layers are collectives over DP ranks too
        graphs = inputs.shape is not None and self.graph_runner.whole_steps
        if graphs and size:
            size = self.graph_runner.padded_size(size) or size
        return size, graphs

    def _sample(self, step: WorkerInput, hidden: Tensor, size: int, graphs: bool) -> Tensors:
        sampler, per_request = self._sampler, step.samples_per_request
        samples = self._sampling_graphs.run(
            (size, per_request, sampler.plain) if graphs else None,
            lambda: sampler.sample_step(hidden, self._inputs.sampled(size), per_request),
        )[: len(step.scheduled.sampled)]
        scores = sampler.logprobs(samples[:, :per_request]) if step.scheduled.top_logprobs else {}
        return {"samples": samples, **scores}

    def _export(self, scheduled: SchedulerOutput, samples: Sequence[int]) -> Tensor:
        return self._table.export_rows([scheduled.rows[scheduled.sampled[n]] for n in samples])

    def _prompt_logprobs(
        self, span: PromptLogprobsSpan, row: int, start: int, batch: Batch, hidden: Tensor
    ) -> Tensors:
        """`start` is where the request's tokens begin in the batch."""
        tokens = slice(start + span.skip, start + span.skip + span.count)
        following = self._table.tokens[row][batch.positions[tokens] + 1]
        chunks = (each.split(PROMPT_LOGPROBS_CHUNK) for each in (hidden[tokens], following))
        scores = [
            self._logprobs.run(self.graph_runner.model.logits(states).float(), targets, span.top)
            for states, targets in zip(*chunks, strict=True)
        ]
        columns = [torch.cat(column) for column in zip(*scores, strict=True)]
        return name_logprobs(f"prompt {span.index}", columns)

    # What follows runs only at start-up, on dummy steps.

    def run(self, step: WorkerInput) -> None:
        """Run a dummy step to its end, and drop its output."""
        self.run_on_stream(partial(self._execute, step))

    def warm_up(self) -> None:
        """Capture the graphs and run a prefill, so that no request is the first to meet a fault."""
        for shape in self.graph_runner.shapes_to_warm():
            self.run_on_stream(partial(self._capture, shape))
        self.graph_runner.end_warm_up()
        self.run(dummy_runs.prompts([2], 2, self._table.lookahead))

    def profile_run(self) -> None:
        """Run dummy steps of every size that the scheduler may choose, and every processor."""
        table = self._table
        limits = (table.max_requests, self._token_budget, table.max_model_len, table.lookahead)
        for step in dummy_runs.every_size(*limits):
            self.run(step)
        if self.graph_runner.dp_attention:  # those sent every token everywhere, the worst case
            self.run(
                WorkerInput(SchedulerOutput(), padded_size=PaddedSize(self._token_budget, False, 0))
            )
        if self._images:
            self.run_on_stream(self._images.profile_run)
        self.warm_up_processors()

    def warm_up_processors(self) -> None:
        self.run_on_stream(partial(self._sampler.processors.warm_up, self._platform))

    def _capture(self, shape: DecodeShape | int) -> None:
        """Capture the graphs of one shape, on padding. Its variants share one forward pass."""
        counts = self._drafter.counts if self._drafter else [0]
        steps = dummy_runs.padding(self._table.null_row, shape, counts)
        inputs, hidden = self._forward(steps[0])
        for step in steps if self.graph_runner.whole_steps else ():
            self._finish(step, inputs, hidden, _NO_MASKS)
            inputs.fill()  # drafting has put its own batch in the buffers
            self.graph_runner.prepare(inputs.batch)
        if not self._drafter and self.graph_runner.can_capture_with_sampling(shape):
            self._sampler.begin_step(steps[0].scheduled, _NO_MASKS)
            self._single_decode(steps[0])
