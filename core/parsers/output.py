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
        self._reasoning = _TextEmitter(lambda text: self._emit(Reasoning(text)))
        self._reasoning_syntax, self._tool_syntax = reasoning, tools
        self._parsing = self._parse(prompt_tail)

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

    def _parse(self, prompt_tail: str) -> Reading[None]:
        reader, syntax, closing = self._reader, self._reasoning_syntax, ""
        if syntax and (phase := syntax.phase(prompt_tail)) != "closed":
            yield from reader.spaces()
            # A model may repeat the marker that its prompt ends with.
            if (yield from reader.take(syntax.start)) or phase == "open":
                yield from self._parse_reasoning(syntax)
                yield from reader.spaces()
                if syntax.answer and (yield from self._drop(syntax.answer[0])):
                    closing = syntax.answer[1]
            elif syntax.skip:
                yield from self._drop(syntax.skip)
        if self._tool_syntax or closing or (syntax and syntax.headers):
            yield from self._parse_answer(closing)
        else:
            yield from reader.stream_until(self._flush_content)
        self._flush_content()

    def _parse_reasoning(self, syntax: ReasoningSyntax) -> Reading[None]:
        """Read up to the closing marker. If that never comes, reasoning ends at the first call."""
        reader, write = self._reader, self._reasoning.write
        openers = self._tool_syntax.openers if self._tool_syntax else ()
        self._reasoning.on_marker()
        while True:
            yield from reader.stream_until(write, syntax.end, *openers)
            if (yield from reader.take(syntax.end)) or not (yield from reader.ahead(1)):
                break
            text, is_call = yield from self._try_call(syntax.end)
            if is_call:
                # A model may only be drafting a call, and that shows when it closes its reasoning.
                text += yield from reader.until(syntax.end)
                if not (yield from reader.peek(syntax.end)):
                    parser = OutputParser(None, self._tool_syntax, "", reader.schemas)
                    self._events += parser.push(text) + parser.finish()
                    break
            write(text)
        reader.claim()
        self._content.on_marker()

    def _try_call(self, end: str) -> Reading[tuple[str, bool]]:
        """Read from an opener until it is clear whether a call begins. Also returns that text."""
        reader = self._reader
        read: list[str] = []
        trial = OutputParser(None, self._tool_syntax, "", reader.schemas)
        while (char := (yield from reader.ahead(1))) and not (yield from reader.peek(end)):
            if (events := trial.push(char)) and not isinstance(events[0], CallStart) and read:
                break  # this character stays unread, since it may begin another opener
            read.append((yield from reader.take(char)))
            if events:
                return "".join(read), isinstance(events[0], CallStart)
        return "".join(read), False

    def _parse_answer(self, closing: str) -> Reading[None]:
        """Read content and calls. `closing` is a marker to drop if the output ends with it."""
        reader, tools, syntax = self._reader, self._tool_syntax, self._reasoning_syntax
        headers = syntax.markers if syntax and syntax.headers else ()
        anywhere, leading = (tools.openers, tools.leading_openers) if tools else ((), ())
        markers, at_start = (*anywhere, *headers, *filter(None, [closing])), True
        while True:
            if at_start:
                yield from reader.spaces()
            self._emit_unclaimed()
            opener = yield from reader.peek(*leading * at_start, *anywhere)
            if tools and opener:
                before = reader.position
                with suppress(MismatchError):
                    yield from tools.read(reader)
                if reader.position == before:
                    yield from reader.take(opener)
            elif header := (yield from self._drop(*headers)):
                if syntax and header == syntax.start:
                    yield from self._parse_reasoning(syntax)
                at_start = True
                continue
            elif closing and (yield from reader.take(closing)):
                yield from reader.spaces()
                if not (yield from reader.ahead(1)):
                    reader.claim()
                    self._content.on_marker()
            self._emit_unclaimed()
            at_start = False
            yield from reader.stream_until(self._emit_unclaimed, *markers)
            if not (yield from reader.ahead(1)):
                return

    def _drop(self, *markers: str) -> Reading[str]:
        if found := (yield from self._reader.take(*markers)):
            self._reader.claim()
            self._content.on_marker()
        return found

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
