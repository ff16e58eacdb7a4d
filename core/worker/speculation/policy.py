"""How many drafts are worth verifying. Outputs do not depend on this; only speed does."""

import math
from collections.abc import Iterable
from functools import cache

from torch import nn

from core.layers import Layer
from core.platforms import Platform
from core.step.schedule import SchedulerOutput
from core.worker.speculation.drafter import Drafter

_DECAY = 0.7  # how much of a request's acceptance counts is kept at each step
_MARGIN = 1.1  # drafts must gain this much, since the estimate leaves out costs such as attention
_SAMPLING_LAUNCHES = 12  # about as many as prepare a pass's inputs, sample, and write the tokens


def _layers(modules: Iterable[nn.Module]) -> set[Layer]:
    return {each for module in modules for each in module.modules() if isinstance(each, Layer)}


class DraftPolicy:
    """Chooses the number of drafts that gives the most expected tokens for their cost.

    The cost of a pass is its roofline time and the time of its launches. Launches favour verifying
    more drafts, which adds none, and count against proposing more, which adds a pass for each.

    A step that verifies no drafts still compares its sample with the first of them, so a request
    that turns predictable is noticed at no cost.
    """

    def __init__(
        self, drafter: Drafter, model: nn.Module, platform: Platform, token_budget: int
    ) -> None:
        self._drafter, self._macs_per_byte = drafter, platform.macs_per_byte
        self._launch_bytes = platform.launch_bytes
        self._token_budget = token_budget
        self._draft_layers = _layers(drafter.modules) & _layers([model])  # those on this stage
        self._target_layers = _layers([model]) - _layers(drafter.modules[:1])
        self._acceptance: dict[int, tuple[float, float]] = {}  # by row: matched, and compared
        self._proposed = 0
        self._cost = cache(self._estimate)

    def choose(self, scheduled: SchedulerOutput) -> tuple[int, int]:
        """How many drafts this step verifies for every request, and how many it proposes."""
        for new in scheduled.admissions:
            self._acceptance[new.row] = (self._drafter.prior_acceptance, 1)
        counts = (self._acceptance[row] for row in scheduled.rows)
        rates = [matched / compared for matched, compared in counts]
        requests, most = len(rates), self._drafter.max_drafts
        best, best_speed = 0, _MARGIN * requests / self._cost(requests, 0)
        expected_tokens, chances = float(requests), rates
        for drafts in range(1, min(most, self._token_budget // requests - 1) + 1):
            expected_tokens += sum(chances)
            chances = [chance * rate for chance, rate in zip(chances, rates, strict=True)]
            if (speed := expected_tokens / self._cost(requests, drafts)) > best_speed:
                best, best_speed = drafts, speed

        # A step with a prefill is compute-bound already, so drafts would not be free in it.
        decoding = len(scheduled.sampled) == sum(scheduled.token_counts)
        to_verify = min(best, self._proposed) if decoding else 0
        self._proposed = min(best + 1, most) if self._draft_layers else most
        return to_verify, self._proposed

    def record(self, row: int, matched: int, samples: int, proposed: int) -> None:
        """Of a request's `samples` in one step, the first `matched` equalled its drafts."""
        compared = min(matched + 1, samples, max(proposed, 1))  # proposing nothing is a miss
        old_matched, old_compared = self._acceptance[row]
        self._acceptance[row] = (old_matched * _DECAY + matched, old_compared * _DECAY + compared)

    def _estimate(self, requests: int, drafts: int) -> float:
        passes = min(drafts + 1, self._drafter.max_drafts)
        drafting = passes * self._time(self._draft_layers, requests)
        return self._time(self._target_layers, requests * (drafts + 1)) + drafting

    def _time(self, layers: set[Layer], tokens: int) -> float:
        """In the bytes that could be read in that time. A layer is about one launch."""
        launches = len(layers) + _SAMPLING_LAUNCHES * bool(layers)
        work = [layer.work(tokens) for layer in layers]
        reading, computing = sum(w[0] for w in work), sum(w[1] for w in work) / self._macs_per_byte
        roofline = math.hypot(reading, computing)  # they overlap, but not perfectly
        return roofline + launches * self._launch_bytes
