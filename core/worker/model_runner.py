from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from core.ipc import heartbeat
from core.platforms import Platform
from core.platforms.stream import Tensors
from core.step.batch import Batch
from core.step.cache_group import CacheGroup
from core.step.schedule import PromptLogprobsSpan
from core.worker import dummy_runs
from core.worker.graph_runner import GraphRunner
from core.worker.input_builder import DecodeShape, InputBuilder
from core.worker.messages import PaddedSize, WorkerInput, WorkerOutput, name_logprobs
from core.worker.request_table import RequestTable, upload_ints
from core.worker.sampler import Sampler
from core.worker.sites import StepSites
from core.worker.speculation.drafter import Drafter, DrafterInput, NewTokens

PROMPT_LOGPROBS_CHUNK = 128
"""Prompt logprobs are computed this many positions at a time, to bound the logits' memory."""

_PADDING_LEN = 64  # the most tokens in each of the empty requests that pad a DP rank's prefill


class _SampleTargets(NamedTuple):
    """Where a step samples: for each request that does, after its newest token and each draft."""

    requests: slice | Tensor
    """The indices of those requests in the batch."""
    logits: Tensor  # [samples, vocabulary]
    host_rows: list[int]  # [samples]
    rows: Tensor  # [samples], the same on the device
    positions: Tensor  # [samples], where each new token will go


class ModelRunner:
    """Runs steps on one device: prepares the inputs, runs the model, samples, and drafts.

    All of it is queued on the platform's stream, and never waits for a tensor's value.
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
    ) -> None:
        self.is_last_stage = graph_runner.last_stage
        """Only the last pipeline stage samples."""
        self.graph_runner = graph_runner
        self._logprobs, self._drafter = sites.logprobs, drafter
        self._has_state = any(group.kind == "state" for group in groups)
        self._stream = platform.stream()
        self._table = RequestTable(
            platform,
            self._stream,
            max_requests=max_requests,
            max_model_len=max_model_len,
            lookahead=drafter.max_drafts if drafter else 0,
            cache_groups=len(groups),
        )
        self._inputs = InputBuilder(sites.advance, self._table, self._stream, groups)
        self._sampler = Sampler(sites, platform, self._stream, self._table)

    def submit(self, step: WorkerInput) -> Callable[[], WorkerOutput]:
        """Queue a step. The function returned waits for its output."""
        pending = self._stream.submit(partial(self._execute, step))

        def wait() -> WorkerOutput:
            tensors = pending.result()
            heartbeat.tick()
            return {name: tensor.tolist() for name, tensor in tensors.items()}

        return wait

    def run(self, step: WorkerInput) -> None:
        """Run a dummy step to its end, and drop its output."""
        self._stream.submit(partial(self._execute, step)).result()
        heartbeat.tick()

    def warm_up(self, token_budget: int) -> None:
        """Capture the graphs and run a prefill, so that no request is the first to meet a fault."""
        table = self._table
        for shape in self.graph_runner.shapes_to_warm(table.lookahead, token_budget):
            self.run(dummy_runs.padding(table.null_row, shape))
        self.graph_runner.end_warm_up()
        self.run(dummy_runs.prompts([2], 2, table.lookahead))

    def profile_run(self, token_budget: int) -> None:
        """Run dummy steps of every size that the scheduler may choose."""
        table = self._table
        for step in dummy_runs.every_size(
            table.max_requests, token_budget, table.max_model_len, table.lookahead
        ):
            self.run(step)

    def close(self) -> None:
        self._stream.close()

    @torch.no_grad()
    def _execute(self, step: WorkerInput) -> Tensors:
        """One step: update the table, build the batch, run the model, sample, and then draft."""
        scheduled, table = step.scheduled, self._table
        if step.last_stage_tokens and not self.is_last_stage:
            table.import_rows(step.last_stage_tokens)
        table.update(scheduled)
        for new in scheduled.admissions:
            self._sampler.upload_row(new.row)

        batch, shape = self._prepare_inputs(step)
        hidden, logits = self.graph_runner.forward(batch, shape)

        results: Tensors = {}
        if not self.is_last_stage:
            return results
        new_tokens = None
        if scheduled.sampled:
            targets = self._sample_targets(step, batch, hidden, logits)
            tokens = self._sample(step, targets, results)
            if self._drafter:
                new_tokens = self._verify_drafts(step, batch, targets, tokens, results)
            table.tokens[targets.rows, targets.positions] = tokens
        if scheduled.prompt_logprobs:
            starts = [0, *accumulate(scheduled.token_counts)]
            for span in scheduled.prompt_logprobs:
                row, start = scheduled.rows[span.index], starts[span.index]
                results |= self._prompt_logprobs(span, row, start, batch, hidden)
        if self._drafter:
            self._propose_drafts(step, batch, hidden, new_tokens)
        if self.graph_runner.pipelined and scheduled.sampled:
            rows = [scheduled.rows[index] for index in scheduled.sampled]
            results["last stage tokens"] = table.export_rows(upload_ints(self._stream, rows))
        return results

    def _prepare_inputs(self, step: WorkerInput) -> tuple[Batch, DecodeShape | None]:
        """The step's batch, padded with the null row, and its shape if it runs as a graph."""
        rows, counts, null = step.scheduled.rows, step.scheduled.token_counts, self._table.null_row
        tokens = sum(counts)
        size = step.padded_size or PaddedSize(tokens, tokens == len(counts), 0)
        if not size.decoding:
            longest = min(_PADDING_LEN, self._table.max_model_len)
            whole, rest = divmod(size.tokens - tokens, longest)
            padding = [longest] * whole + [rest] * bool(rest)
            return self._inputs.prefill(rows + [null] * len(padding), counts + padding), None

        graph_size = self.graph_runner.padded_size(size.tokens)
        shape = (graph_size or size.tokens, step.samples_per_request)
        if self._has_state and graph_size and self.graph_runner.will_capture(shape):
            # Capturing may repeat the forward pass, which would update a request's state twice.
            empty = self._inputs.decode([null] * graph_size, shape)
            self.graph_runner.prepare(empty)
            self.graph_runner.capture(empty, shape)
        batch = self._inputs.decode(rows + [null] * (shape[0] - tokens), shape)
        return batch, shape if graph_size else None

    def _sample_targets(
        self, step: WorkerInput, batch: Batch, hidden: Tensor, logits: Tensor | None
    ) -> _SampleTargets:
        """Select the logits to sample from, and the row and position that each new token goes to.

        A captured step passes the `logits` of all its tokens. Otherwise they are computed here,
        only where they are needed.
        """
        sampled, all_rows = step.scheduled.sampled, step.scheduled.rows
        count, per_request = len(sampled), step.samples_per_request
        sampled_come_first = sampled[-1] == count - 1  # the usual case, in which a view will do
        requests = slice(count) if sampled_come_first else upload_ints(self._stream, sampled)
        host_rows = (
            all_rows[:count] if sampled_come_first else [all_rows[index] for index in sampled]
        )
        rows, positions = batch.rows, batch.context_lens
        if count < rows.numel():
            rows, positions = rows[requests], positions[requests]

        # Drafts are verified only when every request samples, so their tokens come first.
        token_indices = slice(count * per_request) if per_request > 1 else requests
        if logits is None:
            last = token_indices if per_request > 1 else batch.query_starts[1:][requests] - 1
            logits = self.graph_runner.model.logits(hidden[last]).float()
        elif count < batch.rows.numel():
            logits = logits[token_indices]
        if per_request > 1:
            host_rows = [row for row in host_rows for _ in range(per_request)]
            rows, positions = (
                rows.repeat_interleave(per_request),
                batch.positions[token_indices] + 1,
            )
        return _SampleTargets(requests, logits, host_rows, rows, positions)

    def _sample(self, step: WorkerInput, targets: _SampleTargets, results: Tensors) -> Tensor:
        """Sample a token at each target, and add them and their logprobs to `results`."""
        scheduled, per_request = step.scheduled, step.samples_per_request
        _, logits, host_rows, rows, positions = targets
        masks = {
            sample_index * per_request: mask
            for sample_index, mask in scheduled.grammar_masks.items()
        }
        tokens = self._sampler.sample(
            logits, host_rows, rows, positions, scheduled.max_seq_len, masks
        )
        results["tokens"] = tokens.view(-1, per_request)
        if wanted := scheduled.top_logprobs:
            index = upload_ints(
                self._stream, [n * per_request + i for n in wanted for i in range(per_request)]
            )
            scores = self._logprobs.run(logits[index], tokens[index], max(wanted.values()))
            results |= name_logprobs("sampled", scores)
        return tokens

    def _verify_drafts(
        self,
        step: WorkerInput,
        batch: Batch,
        targets: _SampleTargets,
        tokens: Tensor,
        results: Tensors,
    ) -> NewTokens:
        """Accept each request's drafts while they equal its samples, and roll back past the rest.

        The last sample is compared with a draft too, though that draft did not run. It tells the
        policy whether more drafts would have paid.
        """
        table, verified, per_request = self._table, step.drafts_to_verify, step.samples_per_request
        host_rows, rows = targets.host_rows[::per_request], targets.rows[::per_request].contiguous()
        if masks := step.scheduled.grammar_masks:  # a mask holds for one token, so accept none
            with_grammar = upload_ints(
                self._stream, [host_rows[sample_index] for sample_index in masks]
            )
            table.draft_counts.index_fill_(0, with_grammar.long(), 0)
        equal = (tokens == table.tokens[targets.rows, targets.positions]).view(-1, per_request)
        proposed = table.draft_counts[rows]  # [requests]
        # The length of each request's leading run of matches, up to the drafts that it had.
        matched = equal.cumprod(1).sum(1).int().minimum(proposed)  # [requests]
        results["proposed"], results["matched"] = proposed, matched
        rejected = verified - matched.clamp(max=verified)
        positions = batch.context_lens[targets.requests] - rejected
        table.computed[rows] = positions  # the rollback
        hidden_indices = batch.query_starts[1:][targets.requests] - 1 - rejected
        return NewTokens(host_rows, rows, positions, hidden_indices)

    def _propose_drafts(
        self,
        step: WorkerInput,
        batch: Batch,
        hidden: Tensor,
        new_tokens: NewTokens | None,
    ) -> None:
        assert self._drafter
        if step.padded_size and step.padded_size.sampled and self._drafter.modules:
            new_tokens = self._pad_new_tokens(new_tokens, step.padded_size.sampled)
        drafter_input = DrafterInput(
            batch,
            hidden,
            step.scheduled.max_seq_len,
            new_tokens,
            self._table,
            self._inputs,
            self.graph_runner,
            self._sampler,
        )
        self._drafter.propose(drafter_input, step.drafts_to_propose)

    def _pad_new_tokens(self, new: NewTokens | None, size: int) -> NewTokens:
        """Pad with the null row, since a drafter's MoE layers are collectives over DP ranks too."""
        rows = [self._table.null_row] * (size - (len(new.host_rows) if new else 0))
        columns = upload_ints(self._stream, [rows, [1] * len(rows), [0] * len(rows)]).unbind()
        if not new:
            return NewTokens(rows, *columns)
        own = (new.rows, new.positions, new.hidden_indices)
        return NewTokens(new.host_rows + rows, *map(torch.cat, zip(own, columns, strict=True)))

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
