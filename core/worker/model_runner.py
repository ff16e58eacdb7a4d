from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from core.attention import Batch
from core.ipc import heartbeat
from core.platforms import Platform
from core.platforms.stream import Tensors
from core.step.schedule import PromptLogprobsSpan, SchedulerOutput
from core.worker import dummy_runs
from core.worker.graph_runner import GraphRunner
from core.worker.messages import DPBatchSize, WorkerInput, WorkerOutput, name_logprobs
from core.worker.request_table import RequestTable, upload_ints
from core.worker.sampler import Sampler
from core.worker.sites import StepSites
from core.worker.speculation.drafter import Drafter, Sampled, Step

SCORING_ROWS = 128
"""Prompt logprobs are computed this many positions at a time, to bound the logits' memory."""


class ModelRunner:
    def __init__(
        self,
        platform: Platform,
        runner: GraphRunner,
        sites: StepSites,
        rows: int,
        max_len: int,
        drafter: Drafter | None,
    ) -> None:
        self.samples = runner.last_stage
        self.graph_runner = runner
        self._logprobs = sites.logprobs
        self._drafter = drafter
        self._lookahead = drafter.most if drafter else 0
        self._stream = platform.stream()
        self._rows = RequestTable(
            sites.advance, platform, self._stream, rows, max_len, self._lookahead
        )
        self._sampler = Sampler(sites, platform, self._stream, rows + 1)

    def submit(self, job: WorkerInput) -> Callable[[], WorkerOutput]:
        """Queue a step. The function returned waits for it."""
        pending = self._stream.submit(partial(self._step, job))

        def wait() -> WorkerOutput:
            tensors = pending.result()
            heartbeat.tick()
            return {name: tensor.tolist() for name, tensor in tensors.items()}

        return wait

    def warm_up(self, budget: int) -> None:
        """Run each kind of step once, on the null page, so that no request meets a fault first."""
        for size, checked in self.graph_runner.shapes_to_warm(self._lookahead):
            if size * (checked + 1) <= budget or not checked:
                self.run(
                    WorkerInput(SchedulerOutput([self._rows.null] * size, [1] * size), {}, checked)
                )
        self.run(dummy_runs.prompts([2], 3 + self._lookahead, self._lookahead))

    def profile_run(self, budget: int) -> None:
        """Run steps of every size that the scheduler may plan."""
        rows = self._rows
        for job in dummy_runs.every_size(rows.null, budget, rows.max_model_len, self._lookahead):
            self.run(job)

    def run(self, job: WorkerInput) -> None:
        self._stream.submit(partial(self._step, job)).result()
        heartbeat.tick()

    def close(self) -> None:
        self._stream.close()

    @torch.no_grad()
    def _step(self, job: WorkerInput) -> Tensors:
        plan = job.plan
        if job.news and not self.samples:
            self._rows.learn(job.news)
        self._rows.update(plan)
        for new in plan.admissions:
            self._sampler.admit(new)

        padding, decoding, captured = self._padding(job)
        counts = plan.counts + padding
        if job.checked:
            counts = [count + job.checked for count in counts]
        batch = self._rows.advance(plan.rows + [self._rows.null] * len(padding), counts, decoding)
        hidden, logits = self.graph_runner.forward(batch, captured)

        results: Tensors = {}
        if not self.samples:
            return results
        history, sampled = self._rows.tokens[:, : plan.longest], None
        if plan.sampled:
            sampled = self._sample(job, batch, hidden, logits, history, results)
        starts = [0, *accumulate(counts)] if plan.scorings else []
        for scoring in plan.scorings:
            scores = self._score(scoring, plan.rows[scoring.entry], starts, batch, hidden)
            results |= name_logprobs(f"prompt {scoring.entry}", scores)
        if self._drafter:
            if job.common and job.common.sampled and self._drafter.modules:
                sampled = self._padded(sampled, job.common.sampled)
            step = Step(
                batch, hidden, history, sampled, self._rows, self.graph_runner, self._sampler
            )
            self._drafter.propose(step, job.proposed)
        if self.graph_runner.pipelined and plan.sampled:
            rows = upload_ints(self._stream, [plan.rows[entry] for entry in plan.sampled])
            results["news"] = self._rows.news(rows, self._lookahead)
        return results

    def _padding(self, job: WorkerInput) -> tuple[list[int], bool, bool]:
        """The lengths of the empty requests to add; whether all then decode; whether captured."""
        tokens, requests = sum(job.plan.counts), len(job.plan.counts)
        size = job.common or DPBatchSize(tokens, tokens == requests, 0)
        if size.decoding:
            captured = self.graph_runner.captured_size(size.tokens)
            return [1] * ((captured or size.tokens) - tokens), True, bool(captured)
        longest = min(64, self._rows.max_model_len)
        whole, rest = divmod(size.tokens - tokens, longest)
        return [longest] * whole + [rest] * bool(rest), False, False

    def _padded(self, sampled: Sampled | None, size: int) -> Sampled:
        """With null rows, since a drafter's own passes also meet the other lanes'."""
        rows = [self._rows.null] * (size - (len(sampled.host_rows) if sampled else 0))
        columns = upload_ints(self._stream, [rows, [1] * len(rows), [0] * len(rows)]).unbind()
        if not sampled:
            return Sampled(rows, *columns)
        own = (sampled.rows, sampled.newest, sampled.source)
        return Sampled(sampled.host_rows + rows, *map(torch.cat, zip(own, columns, strict=True)))

    def _sample(
        self,
        job: WorkerInput,
        batch: Batch,
        hidden: Tensor,
        logits: Tensor | None,
        history: Tensor,
        results: Tensors,
    ) -> Sampled | None:
        """Draw after each sampled entry's last real token, and after each draft that it checks."""
        plan, width, count = job.plan, job.width, len(job.plan.sampled)
        leading = plan.sampled[-1] == count - 1  # the usual case, in which a view will do
        entries = slice(count) if leading else upload_ints(self._stream, plan.sampled)
        host_rows = plan.rows[:count] if leading else [plan.rows[entry] for entry in plan.sampled]
        rows, positions = batch.rows, batch.context_lens
        if count < rows.numel():
            rows, positions = rows[entries], positions[entries]
        sources = slice(count * width) if job.checked else entries
        if logits is None:
            last = sources if job.checked else batch.query_starts[1:][entries] - 1
            logits = self.graph_runner.model.logits(hidden[last]).float()
        elif count < batch.rows.numel():
            logits = logits[sources]
        each_host_row, each_row = host_rows, rows
        if job.checked:
            each_host_row = [row for row in host_rows for _ in range(width)]
            each_row, positions = rows.repeat_interleave(width), batch.positions[sources] + 1

        masks = {i * width: mask for i, mask in plan.masks.items()}
        if masks and self._drafter:  # a mask holds for one token, so no draft is accepted
            guided = upload_ints(self._stream, [host_rows[i] for i in plan.masks])
            self._rows.offered.index_fill_(0, guided.long(), 0)
        tokens = self._sampler.sample(logits, each_host_row, each_row, positions, history, masks)
        results["tokens"], sampled = tokens.view(count, width), None
        if job.tops:
            asking = [i * width + j for i in job.tops for j in range(width)]
            index = upload_ints(self._stream, asking)
            scores = self._logprobs.run(logits[index], tokens[index], max(job.tops.values()))
            results |= name_logprobs("sampled", scores)
        if self._drafter:
            right = (tokens == self._rows.tokens[each_row, positions]).view(count, width)
            results["offered"] = offered = self._rows.offered[rows]
            results["streaks"] = streaks = right.cumprod(1).sum(1).int().minimum(offered)
            rejected = job.checked - streaks.clamp(max=job.checked)
            self._rows.computed[rows] = newest = batch.context_lens[entries] - rejected
            source = batch.query_starts[1:][entries] - 1 - rejected
            sampled = Sampled(host_rows, rows, newest, source)
        self._rows.tokens[each_row, positions] = tokens
        return sampled

    def _score(
        self, scoring: PromptLogprobsSpan, row: int, starts: list[int], batch: Batch, hidden: Tensor
    ) -> list[Tensor]:
        first = starts[scoring.entry] + scoring.skip
        span = slice(first, first + scoring.count)
        following = self._rows.tokens[row][batch.positions[span] + 1]
        chunks = zip(hidden[span].split(SCORING_ROWS), following.split(SCORING_ROWS), strict=True)
        scores = [
            self._logprobs.run(self.graph_runner.model.logits(states).float(), tokens, scoring.top)
            for states, tokens in chunks
        ]
        return [torch.cat(column) for column in zip(*scores, strict=True)]
