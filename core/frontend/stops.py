"""Finds stop strings in streamed text."""

import bisect
from collections.abc import Iterable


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
