"""Lets a draft model sit out the steps in which drafting does not pay, and catch up afterwards."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from core.step.schedule import SchedulerOutput
from core.worker.messages import TokenSpan

_MOST_PASSES = 4  # of catching up in one step, each as large as the target's largest


@dataclass(slots=True)
class _Progress:
    """How far the two models have run a request. Drafts in flight may have taken both further."""

    pages: list[int]
    target: int
    drafter: int
    current: bool
    """Whether the drafter has run every token that the target has."""
    in_flight: int = 0
    """The decode steps whose accepted drafts are not known yet."""


class DraftBacklog:
    """The tokens that the target has cached and the draft model has not.

    Both keep their KV in the same pages, so a prefix hit may bring pages that the draft model never
    filled. It drafts only when every request of the step is complete. Catching up begins once the
    time that drafting would have saved has reached its cost, so that at most half is ever wasted.
    """

    def __init__(
        self, filled: Callable[[], set[int]], page_size: int, max_drafts: int, token_budget: int
    ) -> None:
        """`filled` returns the pages that have the draft model's KV. The cache removes a page from
        them when it hands it out afresh."""
        self._filled, self._page_size = filled, page_size
        self._max_drafts, self._token_budget = max_drafts, token_budget
        self._rows: dict[int, _Progress] = {}
        self._forgone = 0.0

    def plan(
        self, scheduled: SchedulerOutput, saving: float, cost: Callable[[int], float]
    ) -> tuple[list[list[TokenSpan]], bool]:
        """Return the step's passes of catching up, and whether the drafter can then draft.

        `saving` is the time that drafting would save in this step, or 0 if it would not pay. `cost`
        gives the time in which the drafter runs so many tokens.
        """
        rows = self._advance(scheduled)
        if saving and all(row.current for row in rows.values()):
            for row in rows.values():
                self._fill(row, row.target)
            return [], True

        for row in rows.values():
            row.current = False
        self._forgone = self._forgone + saving if saving else 0
        if not saving or self._forgone < cost(sum(r.target - r.drafter for r in rows.values())):
            return [], False
        passes = self._catch_up(rows)
        if ready := all(row.current for row in rows.values()):
            self._forgone = 0
        return passes, ready

    def record(self, row: int, accepted: int) -> None:
        """Note that a request's oldest decode step in flight has accepted so many drafts."""
        progress = self._rows[row]
        progress.target += accepted
        progress.in_flight -= 1
        if progress.current:  # this may be its last step, and its next turn will hit these pages
            self._fill(progress, progress.target)

    def _advance(self, scheduled: SchedulerOutput) -> dict[int, _Progress]:
        """Count the step's tokens, and return the progress of its requests by row."""
        for new in scheduled.admissions:
            pages = list(new.pages[0])  # the full group's, which is always the first
            hit = takewhile(self._filled().__contains__, pages[: new.computed // self._page_size])
            filled = len(list(hit)) * self._page_size
            self._rows[new.row] = _Progress(pages, new.computed, filled, filled == new.computed)
        for group, row, _, page in scheduled.new_pages:
            if not group:
                self._rows[row].pages.append(page)
        for row, count in zip(scheduled.rows, scheduled.token_counts, strict=True):
            self._rows[row].target += count
        for index in scheduled.sampled:
            self._rows[scheduled.rows[index]].in_flight += scheduled.token_counts[index] == 1
        return {row: self._rows[row] for row in scheduled.rows}

    def _catch_up(self, rows: dict[int, _Progress]) -> list[list[TokenSpan]]:
        passes: list[list[TokenSpan]] = []
        room = 0
        for number, row in rows.items():
            # What lies beyond the drafts that were really accepted is overwritten before its use.
            start, end = row.drafter, row.target + row.in_flight * self._max_drafts
            while start < end:
                if not room:
                    if len(passes) == _MOST_PASSES:
                        return passes
                    passes.append([])
                    room = self._token_budget
                count = min(room, end - start)
                passes[-1].append((number, start, count))
                start, room = start + count, room - count
                self._fill(row, min(start, row.target))
            row.current = True
        return passes

    def _fill(self, row: _Progress, length: int) -> None:
        first, last = row.drafter // self._page_size, length // self._page_size
        if first < last:
            self._filled().update(row.pages[first:last])
        row.drafter = length
