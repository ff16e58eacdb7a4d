"""Finds stop strings in streamed text."""

import bisect
from collections.abc import Iterable

from core.parsers import ReasoningSyntax


class Stops:
    """A request's stop strings, indexed so that a check costs about the same for any number."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._set = set(stops)
        self._sorted = sorted(self._set)
        self._lengths = sorted({len(stop) for stop in self._set})

    def __bool__(self) -> bool:
        return bool(self._set)

    def ending_at(self, text: str, end: int) -> str | None:
        """Return the longest stop string that `text[:end]` ends with."""
        lengths = self._lengths[: bisect.bisect_right(self._lengths, end)]
        endings = (text[end - length : end] for length in reversed(lengths))
        return next((ending for ending in endings if ending in self._set), None)

    def is_proper_prefix(self, text: str) -> bool:
        """Whether a longer stop string begins with `text`."""
        after = bisect.bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)


class StopScanner:
    """Passes one choice's text on, but holds back any suffix that could begin a stop string."""

    def __init__(self, stops: Stops, include: bool) -> None:
        self._stops, self._no_stops = stops, not stops
        self._include = include
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to show, and the stop string if one is now complete."""
        if self._no_stops:
            return text, None
        old, text = len(self._held), self._held + text
        for end in range(old + 1, len(text) + 1) if may_stop else ():
            if stop := self._stops.ending_at(text, end):
                self._held = ""
                return text[: end if self._include else end - len(stop)], stop
        safe = 0
        while not self._stops.is_proper_prefix(text[safe:]):
            safe += 1  # this ends, since the empty string is a prefix of every stop string
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class AnswerStopScanner(StopScanner):
    """A `StopScanner` for a chat, in which stop strings apply to the answer, not to reasoning."""

    def __init__(self, stops: Stops, include: bool, syntax: ReasoningSyntax, opened: bool) -> None:
        super().__init__(stops, include)
        self._syntax = syntax
        self._phase = "reasoning" if opened else "start"  # then "gap", and at last "answer"
        self._recent = ""  # the reasoning's last characters, already passed on
        self._undecided = ""  # held back, since it may begin a marker

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        passed = ""
        while text and self._phase != "answer":
            skip = self._skip_reasoning if self._phase == "reasoning" else self._skip_marker
            skipped, text = skip(text)
            passed += skipped
        visible, stop = super().push(text, may_stop)
        return passed + visible, stop

    def flush(self) -> str:
        undecided, self._undecided = self._undecided, ""
        return undecided + super().flush()

    def _skip_reasoning(self, text: str) -> tuple[str, str]:
        end, window = self._syntax.end, self._recent + text
        if (found := window.find(end)) < 0:
            self._recent = window[-len(end) :]
            return text, ""
        cut = found + len(end) - len(self._recent)
        self._phase, self._recent = "gap", ""
        return text[:cut], text[cut:]

    def _skip_marker(self, text: str) -> tuple[str, str]:
        text, self._undecided = self._undecided + text, ""
        rest, markers = text.lstrip(), self._syntax.markers
        if marker := next((each for each in markers if rest.startswith(each)), None):
            self._phase = "reasoning" if marker == self._syntax.start else "gap"
            cut = len(text) - len(rest) + len(marker)
        elif any(each.startswith(rest) for each in markers):
            self._undecided = text
            return "", ""
        else:
            cut = len(text) - len(rest) if self._phase == "gap" else 0
            self._phase = "answer"
        return text[:cut], text[cut:]
