"""One choice's text, split into events as it arrives."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from core.parsers.calls import CallReader
from core.parsers.events import CallStart, Content, Event, Reasoning
from core.parsers.reader import MismatchError, Reading
from core.parsers.syntax import ReasoningSyntax, ToolSyntax


class OutputParser:
    """However the text is cut into chunks, the events join to the same reasoning, content and
    calls. `schemas` holds the offered tools' parameters, by name."""

    def __init__(
        self,
        reasoning: ReasoningSyntax | None,
        tools: ToolSyntax | None,
        prompt_tail: str,
        schemas: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._events: list[Event] = []
        self._reader = CallReader(schemas, self._emit)
        self._content = _Prose(lambda text: self._emit(Content(text)))
        self._parsing = self._parse(reasoning, tools, prompt_tail)

    def push(self, text: str) -> list[Event]:
        return self._resume(text, last=False)

    def finish(self) -> list[Event]:
        """The events that were held back in case a marker followed."""
        return self._resume("", last=True)

    def _resume(self, text: str, last: bool) -> list[Event]:
        self._reader.feed(text, last)
        next(self._parsing, None)
        events, self._events = self._events, []
        return _joined(events)

    def _emit(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._content.interrupt()
        self._events.append(event)

    def _parse(
        self, reasoning: ReasoningSyntax | None, tools: ToolSyntax | None, prompt_tail: str
    ) -> Reading[None]:
        if reasoning and (phase := reasoning.phase(prompt_tail)) != "closed":
            yield from self._reason(reasoning, phase == "open")
        if tools:
            yield from self._answer_with(tools)
        else:
            yield from self._reader.stream_until(self._pass_on)
        self._pass_on()

    def _reason(self, syntax: ReasoningSyntax, opened: bool) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        # A model may repeat the marker that its prompt ends with.
        if (yield from reader.take(syntax.start)) or opened:
            thoughts = _Prose(lambda text: self._emit(Reasoning(text)))
            thoughts.interrupt()
            yield from reader.stream_until(thoughts.write, syntax.end)
            yield from reader.take(syntax.end)
            reader.claim()
            self._content.interrupt()

    def _answer_with(self, syntax: ToolSyntax) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        openers = (*syntax.leading_openers, *syntax.openers)
        while True:
            self._keep()
            if opener := (yield from reader.peek(*openers)):
                before = reader.position
                with suppress(MismatchError):
                    yield from syntax.read(reader)
                if reader.position == before:
                    yield from reader.take(opener)
                self._keep()
            openers = syntax.openers
            yield from reader.stream_until(self._keep, *openers)
            if not (yield from reader.ahead(1)):
                return

    def _keep(self, _: str = "") -> None:
        """What has been read and is no part of a call is content."""
        self._content.write(self._reader.claim())

    def _pass_on(self, _: str = "") -> None:
        self._keep()
        self._content.flush()


class _Prose:
    """Passes text on, less the whitespace that only sets a marker off."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._spaces: list[str] = []
        self._begun = self._interrupted = self._skipping = False

    def write(self, text: str) -> None:
        text = text.lstrip() if self._skipping else text
        if words := text.rstrip():
            self._emit("".join(self._spaces) + words)
            self._spaces.clear()
            self._begun, self._interrupted, self._skipping = True, False, False
        if spaces := text[len(words) :]:
            self._spaces.append(spaces)

    def interrupt(self) -> None:
        """A marker came. If there is text on both sides, one run of whitespace stays between."""
        if not self._begun:
            self._spaces.clear()
        self._interrupted = True
        self._skipping = not self._begun or bool(self._spaces)

    def flush(self) -> None:
        if not self._interrupted:
            self._emit("".join(self._spaces))
            self._spaces.clear()


def _joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallStart:
            joined += run
        elif text := "".join(event.text for event in run if not isinstance(event, CallStart)):
            joined.append(kind(text))
    return joined
