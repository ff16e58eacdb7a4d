"""The streaming parser that applies a model's syntaxes to its output."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from core.parsers.calls import CallReader
from core.parsers.events import CallStart, Content, Event, Reasoning
from core.parsers.reader import MismatchError, Reading
from core.parsers.syntax import ReasoningSyntax, ToolSyntax


class OutputParser:
    """Splits one choice's streamed text into reasoning, content and tool-call events.

    The result does not depend on how the text is cut into chunks. `prompt_tail` is the end of the
    prompt, which shows whether reasoning is already open. `schemas` maps the name of each of the
    request's tools to the schema of its parameters.
    """

    def __init__(
        self,
        reasoning: ReasoningSyntax | None,
        tools: ToolSyntax | None,
        prompt_tail: str,
        schemas: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._events: list[Event] = []
        self._reader = CallReader(schemas, self._emit)
        self._content = _TextEmitter(lambda text: self._emit(Content(text)))
        self._parsing = self._parse(reasoning, tools, prompt_tail)

    def push(self, text: str) -> list[Event]:
        """Add text, and return the events that it completes."""
        return self._resume(text, last=False)

    def finish(self) -> list[Event]:
        """End the text, and return the events that were held back in case a marker followed."""
        return self._resume("", last=True)

    def _resume(self, text: str, last: bool) -> list[Event]:
        self._reader.feed(text, last)
        next(self._parsing, None)
        events, self._events = self._events, []
        return _merge_adjacent(events)

    def _emit(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._content.on_marker()
        self._events.append(event)

    def _parse(
        self, reasoning: ReasoningSyntax | None, tools: ToolSyntax | None, prompt_tail: str
    ) -> Reading[None]:
        if reasoning and (phase := reasoning.phase(prompt_tail)) != "closed":
            yield from self._parse_reasoning(reasoning, phase == "open")
        if tools:
            yield from self._parse_answer(tools)
        else:
            yield from self._reader.stream_until(self._flush_content)
        self._flush_content()

    def _parse_reasoning(self, syntax: ReasoningSyntax, opened: bool) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        # A model may repeat the marker that its prompt ends with.
        if (yield from reader.take(syntax.start)) or opened:
            reasoning_text = _TextEmitter(lambda text: self._emit(Reasoning(text)))
            reasoning_text.on_marker()
            yield from reader.stream_until(reasoning_text.write, syntax.end)
            yield from reader.take(syntax.end)
        elif not (syntax.skip and (yield from reader.take(syntax.skip))):
            return
        reader.claim()
        self._content.on_marker()

    def _parse_answer(self, syntax: ToolSyntax) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        openers = (*syntax.leading_openers, *syntax.openers)
        while True:
            self._emit_unclaimed()
            if opener := (yield from reader.peek(*openers)):
                before = reader.position
                with suppress(MismatchError):
                    yield from syntax.read(reader)
                if reader.position == before:
                    yield from reader.take(opener)
                self._emit_unclaimed()
            openers = syntax.openers
            yield from reader.stream_until(self._emit_unclaimed, *openers)
            if not (yield from reader.ahead(1)):
                return

    def _emit_unclaimed(self, _: str = "") -> None:
        """Text that has been read, and that no call has claimed, is content."""
        self._content.write(self._reader.claim())

    def _flush_content(self, _: str = "") -> None:
        self._emit_unclaimed()
        self._content.flush()


class _TextEmitter:
    """Emits reasoning or content, without the whitespace that only separates it from a marker."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._spaces: list[str] = []
        self._has_text = self._after_marker = self._skipping = False

    def write(self, text: str) -> None:
        text = text.lstrip() if self._skipping else text
        if words := text.rstrip():
            self._emit("".join(self._spaces) + words)
            self._spaces.clear()
            self._has_text, self._after_marker, self._skipping = True, False, False
        if spaces := text[len(words) :]:
            self._spaces.append(spaces)

    def on_marker(self) -> None:
        """If there is text on both sides of the marker, one run of whitespace is kept between."""
        if not self._has_text:
            self._spaces.clear()
        self._after_marker = True
        self._skipping = not self._has_text or bool(self._spaces)

    def flush(self) -> None:
        if not self._after_marker:
            self._emit("".join(self._spaces))
            self._spaces.clear()


def _merge_adjacent(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallStart:
            merged += run
        elif text := "".join(event.text for event in run if not isinstance(event, CallStart)):
            merged.append(kind(text))
    return merged
