from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from core.attention import Batch
from core.executor.rows import Rows, upload_ints
from core.executor.runner import Runner
from core.executor.sampler import Sampler, SamplingSites
from core.platforms import Platform
from core.platforms.stream import Tensors
from core.scheduler.messages import Admission, Plan, Sampling, Scoring, StepResult, TokenLogprobs

SCORING_ROWS = 128
"""Prompt logprobs are computed this many positions at a time, to bound the logits' memory."""


class Executor:
    def __init__(
        self, platform: Platform, runner: Runner, sites: SamplingSites, rows: int, max_len: int
    ) -> None:
        self._runner = runner
        self._logprobs = sites.logprobs
        self._stream = platform.stream()
        self._rows = Rows(platform, self._stream, rows, max_len)
        self._sampler = Sampler(sites, platform, self._stream, rows)
        self._wanted: dict[int, int | None] = {}  # by row, how many alternatives to report

    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queue a step. The function returned waits for it."""
        self._wanted.update((new.row, new.sampling.logprobs) for new in plan.admissions)
        wanted = ((i, self._wanted[plan.rows[entry]]) for i, entry in enumerate(plan.sampled))
        tops = {i: top for i, top in wanted if top is not None}
        pending = self._stream.submit(lambda: self._step(plan, tops))
        return lambda: _read(plan, tops, pending.result())

    def warm_up(self) -> None:
        """Run each kind of step once, on the null page, so that no request meets a fault first."""
        for size in self._runner.sizes_to_warm():
            self.launch(Plan([self._rows.null] * size, [1] * size))()
        sampling = Sampling(1, temperature=1, presence_penalty=1, logprobs=1)
        length = min(2, self._rows.tokens.shape[1] - 1)
        new = Admission(0, [0] * length, length, 0, [0], sampling)
        self.launch(Plan([0], [length], [0], length, [new]))()

    def close(self) -> None:
        self._stream.close()

    @torch.no_grad()
    def _step(self, plan: Plan, tops: dict[int, int]) -> Tensors:
        self._rows.update(plan)
        for new in plan.admissions:
            self._sampler.admit(new)

        padding = self._runner.padding(plan.counts)
        if padding is None:
            batch = self._rows.advance(plan.rows, plan.counts)
            hidden, logits = self._runner.run(batch)
        else:
            rows = plan.rows + [self._rows.null] * padding
            batch = self._rows.advance(rows, plan.counts + [1] * padding)
            hidden, logits = self._runner.replay(batch)

        results = self._sample(plan, tops, batch, hidden, logits) if plan.sampled else {}
        starts = [0, *accumulate(plan.counts)] if plan.scorings else []
        for scoring in plan.scorings:
            scores = self._score(scoring, plan.rows[scoring.entry], starts, batch, hidden)
            results |= _named(f"prompt {scoring.entry}", scores)
        return results

    def _sample(
        self, plan: Plan, tops: dict[int, int], batch: Batch, hidden: Tensor, logits: Tensor | None
    ) -> Tensors:
        count = len(plan.sampled)
        leading = plan.sampled[-1] == count - 1  # the usual case, in which a view will do
        entries = slice(count) if leading else upload_ints(self._stream, plan.sampled)
        if logits is None:
            logits = self._runner.model.logits(hidden[batch.query_starts[1:][entries] - 1]).float()
        else:
            logits = logits[entries]
        rows, positions = batch.rows[entries], batch.context_lens[entries]
        host_rows = [plan.rows[entry] for entry in plan.sampled]
        history = self._rows.tokens[:, : plan.longest]
        tokens = self._sampler.sample(logits, host_rows, rows, positions, history)
        self._rows.tokens[rows, positions] = tokens

        results = {"tokens": tokens}
        if tops:
            asking = upload_ints(self._stream, list(tops))
            scores = self._logprobs.run(logits[asking], tokens[asking], max(tops.values()))
            results |= _named("sampled", scores)
        return results

    def _score(
        self, scoring: Scoring, row: int, starts: list[int], batch: Batch, hidden: Tensor
    ) -> list[Tensor]:
        first = starts[scoring.entry] + scoring.skip
        span = slice(first, first + scoring.count)
        following = self._rows.tokens[row][batch.positions[span] + 1]
        chunks = zip(hidden[span].split(SCORING_ROWS), following.split(SCORING_ROWS), strict=True)
        scores = [
            self._logprobs.run(self._runner.model.logits(states).float(), tokens, scoring.top)
            for states, tokens in chunks
        ]
        return [torch.cat(column) for column in zip(*scores, strict=True)]


def _named(prefix: str, scores: Sequence[Tensor]) -> Tensors:
    fields = TokenLogprobs.__struct_fields__
    return {f"{prefix} {field}": tensor for field, tensor in zip(fields, scores, strict=True)}


def _logprobs(prefix: str, results: Tensors, tops: Sequence[int]) -> list[TokenLogprobs]:
    columns = (results[f"{prefix} {field}"].tolist() for field in TokenLogprobs.__struct_fields__)
    return [
        TokenLogprobs(logprob, rank, ids[:top], values[:top])
        for logprob, rank, ids, values, top in zip(*columns, tops, strict=True)
    ]


def _read(plan: Plan, tops: dict[int, int], results: Tensors) -> StepResult:
    tokens = results["tokens"][:, None].tolist() if plan.sampled else []
    result = StepResult(dict(zip(plan.sampled, tokens, strict=True)))
    if tops:
        scores = _logprobs("sampled", results, list(tops.values()))
        result.logprobs = {plan.sampled[i]: [score] for i, score in zip(tops, scores, strict=True)}
    for each in plan.scorings:
        prefix = f"prompt {each.entry}"
        result.prompt_logprobs[each.entry] = _logprobs(prefix, results, [each.top] * each.count)
    return result
