"""Runs a drafter's part of each step."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from core.step.batch import Batch
from core.worker.graph_runner import GraphRunner
from core.worker.input_builder import InputBuilder, StepInputs
from core.worker.messages import WorkerInput
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler
from core.worker.speculation.drafter import Drafter
from core.worker.speculation.step import DraftStep


class DraftRunner:
    """After a step has sampled, this fills the drafter's cache and has it propose.

    Where whole steps are captured, each of the two is one graph. Elsewhere each pass of the
    drafter's model is a graph of its own, as the target's is.
    """

    def __init__(
        self,
        drafter: Drafter,
        graph_runner: GraphRunner,
        table: RequestTable,
        inputs: InputBuilder,
        sampler: Sampler,
    ) -> None:
        self._drafter, self._graph_runner = drafter, graph_runner
        self._table, self._inputs, self._sampler = table, inputs, sampler
        self._ingest_graphs = graph_runner.graph_set("the drafter's layers")
        self._propose_graphs = graph_runner.graph_set("drafting")
        self._pass_graphs = graph_runner.graph_set("a pass of the drafter")
        self._pass_inputs: dict[Hashable, list[Tensor]] = {}

    def run(
        self, step: WorkerInput, inputs: StepInputs, hidden: Tensor, size: int, graphs: bool
    ) -> None:
        """`size` requests have sampled, with their padding. `graphs` is whether in a graph."""
        drafter, scheduled = self._drafter, step.scheduled
        for spans in step.catch_up:
            batch = self._inputs.spans(spans)
            self._graph_runner.prepare(batch, drafting=True)
            drafter.ingest(batch, hidden)
        if step.skip_drafter:
            self._table.draft_counts.zero_()
            return
        # A lazy drafter's own passes have cached the drafts that a decode step verifies.
        decodes_only = inputs.decoding and len(scheduled.sampled) == len(scheduled.rows)
        cached = not drafter.has_cache or (drafter.lazy and (decodes_only or step.catch_up))
        states = hidden if cached else self._ingest(inputs, hidden, graphs)
        if size:
            self._propose(step, states, size, graphs)

    def _ingest(self, inputs: StepInputs, hidden: Tensor, graphs: bool) -> Tensor | None:
        drafter, decoding = self._drafter, inputs.decoding

        def shift(batch: Batch) -> None:
            if drafter.shifted:
                self._inputs.shift(batch, batch.rows if decoding else None)

        def ingest(batch: Batch) -> Any:
            shift(batch)
            return drafter.ingest(batch, hidden[: len(batch.slots)])

        if graphs:
            return self._graph_runner.run(self._ingest_graphs, inputs, ingest)
        if not decoding:
            return ingest(inputs.batch)
        shift(inputs.batch)
        return self._replay(drafter.ingest, inputs.batch, hidden[: len(inputs.batch.slots)])

    def _propose(self, step: WorkerInput, states: Tensor | None, size: int, graphs: bool) -> None:
        table, count = self._table, step.drafts_to_propose

        def propose() -> None:
            history = table.tokens if graphs else table.tokens[:, : step.scheduled.max_seq_len]
            tools = (table, self._inputs, self._sampler, self._run_pass)
            draft_step = DraftStep(self._inputs.sampled(size), states, history, *tools)
            self._drafter.propose(draft_step, count)

        self._graph_runner.set_ragged(False)  # every DP rank drafts for `size` requests
        plain = self._sampler.plain or not self._drafter.modules  # only a model's drafts sample
        self._propose_graphs.run((size, count, plain) if graphs else None, propose)

    def _run_pass(self, layers: Callable[..., Tensor], batch: Batch, *tensors: Tensor) -> Tensor:
        self._graph_runner.prepare(batch, drafting=True)
        return self._replay(layers, batch, *tensors)

    def _replay(self, layers: Callable[..., Any], batch: Batch, *tensors: Tensor) -> Any:
        """Run one pass, as a graph of its own if it is not part of a larger one."""
        runner, requests = self._graph_runner, len(batch.rows)
        # Ranks agree on each capture, and under DP attention they do not all draft in every step.
        if runner.whole_steps or runner.dp_attention or runner.padded_size(requests) != requests:
            return layers(batch, *tensors)
        shape = (layers, requests, len(batch.slots))
        if shape not in self._pass_inputs:
            self._pass_inputs[shape] = [each.new_empty(each.shape) for each in tensors]
        fixed = [to.copy_(each) for to, each in zip(self._pass_inputs[shape], tensors, strict=True)]
        return self._pass_graphs.run(shape, lambda: layers(batch, *fixed))
