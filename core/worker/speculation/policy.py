"""How many drafts are worth checking. Outputs do not depend on this; only speed does."""

import math
from collections.abc import Iterable
from functools import cache

from torch import nn

from core.layers import Layer
from core.step.schedule import SchedulerOutput
from core.worker.speculation.drafter import Drafter

_MEMORY = 0.7  # how much of a request's record outlasts a step
_MARGIN = 1.1  # for what the estimate of cost leaves out, such as attention


def _layers(modules: Iterable[nn.Module]) -> set[Layer]:
    return {each for module in modules for each in module.modules() if isinstance(each, Layer)}


class DraftPolicy:
    """Weighs the tokens that each depth is likely to gain against its cost on the roofline.

    A step that checks no drafts still compares its sample with the first of them, so a request
    that turns predictable is noticed at no cost.
    """

    def __init__(
        self, drafter: Drafter, model: nn.Module, macs_per_byte: float, budget: int
    ) -> None:
        self._drafter, self._macs_per_byte, self._budget = drafter, macs_per_byte, budget
        self._drafting = _layers(drafter.modules) & _layers([model])  # of this stage
        self._target = _layers([model]) - _layers(drafter.modules[:1])
        self._records: dict[int, tuple[float, float]] = {}  # by row: fading hits and trials
        self._proposed = 0
        self._cost = cache(self._estimate)

    def choose(self, plan: SchedulerOutput) -> tuple[int, int]:
        """How many drafts this step checks for every request, and how many it makes."""
        for new in plan.admissions:
            self._records[new.row] = (self._drafter.prior, 1)
        rates = [hits / trials for hits, trials in (self._records[row] for row in plan.rows)]
        requests, most = len(rates), self._drafter.most
        best, best_speed = 0, _MARGIN * requests / self._cost(requests, 0)
        gain, survival = float(requests), rates
        for depth in range(1, min(most, self._budget // requests - 1) + 1):
            gain += sum(survival)
            survival = [chance * rate for chance, rate in zip(survival, rates, strict=True)]
            if (speed := gain / self._cost(requests, depth)) > best_speed:
                best, best_speed = depth, speed

        decoding = len(plan.sampled) == sum(plan.counts)  # a prefill leaves no arithmetic idle
        checked = min(best, self._proposed) if decoding else 0
        self._proposed = min(best + 1, most) if self._drafting else most
        return checked, self._proposed

    def record(self, row: int, streak: int, compared: int, offered: int) -> None:
        """Of the first `compared` positions, `streak` in a row had the right draft."""
        trials = min(streak + 1, compared, max(offered, 1))  # offering nothing is a miss
        old_hits, old_trials = self._records[row]
        self._records[row] = (old_hits * _MEMORY + streak, old_trials * _MEMORY + trials)

    def _estimate(self, requests: int, depth: int) -> float:
        drafting = min(depth + 1, self._drafter.most) * self._time(self._drafting, requests)
        return self._time(self._target, requests * (depth + 1)) + drafting

    def _time(self, layers: set[Layer], tokens: int) -> float:
        work = [layer.work(tokens) for layer in layers]
        reading, computing = sum(w[0] for w in work), sum(w[1] for w in work) / self._macs_per_byte
        return math.hypot(reading, computing)  # they overlap, but not perfectly
