"""How many drafts are worth verifying. Outputs do not depend on this; only speed does."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from torch import nn

from core.layers import Layer
from core.platforms import Platform
from core.step.schedule import SchedulerOutput
from core.worker.messages import TokenSpan
from core.worker.speculation.backlog import DraftBacklog
from core.worker.speculation.drafter import Drafter

_DECAY = 0.7  # how much of a request's acceptance counts is kept at each step
_MARGIN = 1.1  # drafts must gain this much, since the estimate leaves out costs such as attention
_SAMPLING_LAUNCHES = 12  # about as many as prepare a pass's inputs, sample, and write the tokens


def _layers(modules: Iterable[nn.Module]) -> set[Layer]:
    return {each for module in modules for each in module.modules() if isinstance(each, Layer)}


class DraftPlan(NamedTuple):
    """What a step does about drafts. The fields are those of `WorkerInput`."""

    drafts_to_verify: int
    drafts_to_propose: int
    catch_up: list[list[TokenSpan]] = []
    skip_drafter: bool = False


class DraftPolicy:
    """Chooses the number of drafts that gives the most expected tokens for their cost.

    The cost of a pass is its roofline time and the time of its launches. Launches favour verifying
    more drafts, which adds none, and count against proposing more, which adds a pass for each.

    A step that verifies no drafts still compares its sample with the first of them, so a request
    that turns predictable is noticed. A drafter with a `backlog` is skipped altogether in a batch
    so large that even its usual acceptance would not pay.
    """

    def __init__(
        self,
        drafter: Drafter,
        models: Sequence[nn.Module],
        platform: Platform,
        token_budget: int,
        backlog: DraftBacklog | None = None,
    ) -> None:
        """`models` are this stage's part of the target, and then any model of the drafter's own."""
        self._drafter, self._macs_per_byte = drafter, platform.macs_per_byte
        self._launch_bytes = platform.launch_bytes
        self._stages = platform.settings.pipeline_parallel_size
        self._token_budget, self._backlog = token_budget, backlog
        self._draft_layers = _layers(drafter.modules) & _layers(models)
        self._target_layers = _layers(models[:1]) - _layers(drafter.modules[:1])
        self._acceptance: dict[int, tuple[float, float]] = {}  # by row: matched, and compared
        self._proposed = 0
        self._cost = cache(self._estimate)
        self._draft_time = lru_cache(1024)(partial(self._time, self._draft_layers))
        self._target_time = cache(partial(self._time, self._target_layers))

    def choose(self, scheduled: SchedulerOutput) -> DraftPlan:
        """How many drafts this step verifies for every request, and how many it proposes."""
        prior = self._drafter.prior_acceptance
        for new in scheduled.admissions:
            self._acceptance[new.row] = (prior, 1)
        counts = (self._acceptance[row] for row in scheduled.rows)
        rates = [matched / compared for matched, compared in counts]
        best, _ = self._best(rates)
        # A step with a prefill is compute-bound already, so drafts would not be free in it.
        prefills = len(scheduled.sampled) < sum(scheduled.token_counts) or scheduled.image_chunks
        to_verify = 0 if prefills else min(best, self._proposed)
        self._proposed = self._count(best)
        if not self._backlog:
            return DraftPlan(to_verify, self._proposed)

        _, saving = self._best([max(rate, prior) for rate in rates])
        step_time = self._stages * self._target_time(len(rates))
        passes, ready = self._backlog.plan(scheduled, saving * step_time, self._draft_time)
        self._proposed *= ready
        return DraftPlan(to_verify, self._proposed, passes, not ready)

    def record(self, row: int, matched: int, samples: int, proposed: int) -> None:
        """Of a request's `samples` in one step, the first `matched` equalled its drafts."""
        if self._backlog:
            self._backlog.record(row, min(matched, samples - 1))
            if not proposed:  # the drafter was skipped, and did not miss
                return
        compared = min(matched + 1, samples, max(proposed, 1))  # proposing nothing is a miss
        old_matched, old_compared = self._acceptance[row]
        self._acceptance[row] = (old_matched * _DECAY + matched, old_compared * _DECAY + compared)

    def _best(self, rates: list[float]) -> tuple[int, float]:
        """The best number of drafts at those rates, and how many plain steps' time it saves."""
        requests = len(rates)
        plain = self._cost(requests, 0)
        best, best_speed, saving = 0, _MARGIN * requests / plain, 0.0
        expected_tokens, chances = float(requests), rates
        most = min(self._drafter.max_drafts, self._token_budget // requests - 1)
        for drafts in range(1, most + 1):
            expected_tokens += sum(chances)
            chances = [chance * rate for chance, rate in zip(chances, rates, strict=True)]
            if (speed := expected_tokens / (cost := self._cost(requests, drafts))) > best_speed:
                best, best_speed, saving = drafts, speed, expected_tokens / requests - cost / plain
        return best, saving

    def _count(self, drafts: int) -> int:
        """How many to propose, so that `drafts` can be verified."""
        counts = self._drafter.counts
        return next(n for n in counts if n >= drafts) if self._draft_layers else counts[-1]

    def _estimate(self, requests: int, drafts: int) -> float:
        passes = self._drafter.passes(self._count(drafts)) if drafts or not self._backlog else []
        drafting = sum(self._draft_time(requests * tokens) for tokens in passes)
        return self._stages * self._target_time(requests * (drafts + 1)) + drafting

    def _time(self, layers: set[Layer], tokens: int) -> float:
        """In the bytes that could be read in that time. A layer is about one launch."""
        launches = len(layers) + _SAMPLING_LAUNCHES * bool(layers)
        work = [layer.work(tokens) for layer in layers]
        reading, computing = sum(w[0] for w in work), sum(w[1] for w in work) / self._macs_per_byte
        roofline = math.hypot(reading, computing)  # they overlap, but not perfectly
        return roofline + launches * self._launch_bytes
