"""The reader that a tool syntax parses with."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from core.parsers.events import CallArguments, CallStart, Event
from core.parsers.json_text import as_json, copy_value, read_string, read_value
from core.parsers.reader import MismatchError, Reader, Reading

_NAME = re.compile(r"[\w.:/-]*")


class CallReader(Reader):
    """A `Reader` that also parses the parts of tool calls, and emits them as events.

    `start`, `write` and `drop` claim all the text read so far as part of a call. Text that is left
    unclaimed becomes content, so a syntax can give up at any point without losing any.
    """

    def __init__(
        self, schemas: Mapping[str, Mapping[str, Any]], emit: Callable[[Event], None]
    ) -> None:
        super().__init__()
        self.schemas = schemas
        self._emit = emit

    def start(self, name: str) -> None:
        """Begin a call to this tool."""
        self.claim()
        self._emit(CallStart(name))

    def write(self, text: str) -> None:
        """Append JSON text to the current call's arguments."""
        self.claim()
        self._emit(CallArguments(text))

    def drop(self, *markers: str) -> Reading[bool]:
        """Discard whitespace and one of these closing markers, if one is next."""
        yield from self.spaces()
        if found := (yield from self.take(*markers)):
            self.claim()
        return bool(found)

    def name(self, *ends: str) -> Reading[str]:
        """Read an unquoted tool name, up to one of `ends`."""
        # Try the request's tool names first, since they may contain any character, even an end.
        candidates = {name + end: name for name in self.schemas for end in ends}
        if found := (yield from self.peek(*sorted(candidates, key=len, reverse=True))):
            return (yield from self.take(candidates[found]))
        yield from self.spaces()
        if name := (yield from self.span(_NAME)):
            return name
        raise MismatchError

    def arguments(self, name: str) -> Reading[None]:
        """Read a JSON object as the arguments of a new call."""
        yield from self.spaces()
        if not (yield from self.peek("{")):
            raise MismatchError
        self.start(name)
        yield from copy_value(self, self.write)

    def value(self, end: str) -> Reading[None]:
        """Append the text up to `end` to the arguments: unchanged if it is JSON, or else quoted."""
        start = self.position
        with suppress(MismatchError):
            yield from read_value(self)  # skips over any `end` inside a JSON string
        yield from self.until(end)
        if not (yield from self.peek(end)):
            raise MismatchError
        read = self.claim()
        text = read[len(read) - (self.position - start) :]
        self.write(as_json(text) or json.dumps(text, ensure_ascii=False))

    def json_call(self, offered_only: bool = False) -> Reading[None]:
        """Read `{"name": ..., "arguments": {...}}`, with the keys in either order.

        Set `offered_only` if no marker distinguishes a call from an ordinary JSON answer. Then only
        the name of one of the request's tools makes it a call.
        """
        name = arguments = ""
        yield from self.expect("{")
        while not (name and arguments):
            key = yield from self._key()
            if key == "name" and not name:
                name = yield from read_string(self)
                plausible = not offered_only and name.isprintable()
                if not name or not (plausible or name in self.schemas):
                    raise MismatchError
            elif key in ("arguments", "parameters") and not arguments:
                if name and (yield from self.peek("{")):
                    yield from self.arguments(name)
                    break
                arguments = _as_object((yield from read_value(self)))
            elif key in ("id", "type"):
                yield from read_value(self)
            else:
                raise MismatchError
            yield from self.spaces()
            if name and not arguments and (yield from self.peek("}")):
                arguments = "{}"
            elif not (name and arguments):
                yield from self.expect(",")
        else:
            self.start(name)
            self.write(arguments)
        yield from self._end_json_call()

    def json_calls(self, offered_only: bool = False) -> Reading[None]:
        """Read a JSON array of the objects that `json_call` reads."""
        yield from self.expect("[")
        yield from self.json_call(offered_only)
        while not (yield from self.drop("]")):
            yield from self.expect(",")
            yield from self.json_call(offered_only)

    def _key(self) -> Reading[str]:
        key = yield from read_string(self)
        yield from self.expect(":")
        yield from self.spaces()
        return key

    def _end_json_call(self) -> Reading[None]:
        """The call is already complete, so a missing closing brace is tolerated."""
        while not (yield from self.drop("}")) and (yield from self.take(",")):
            if (yield from self._key()) not in ("id", "type"):
                raise MismatchError
            yield from read_value(self)


def _as_object(value: str) -> str:
    """Return the arguments as an object. Some models write null for none, or a quoted string."""
    if value.startswith('"'):
        value = as_json(json.loads(value) or "{}") or ""
    if value == "null":
        return "{}"
    if not value.startswith("{"):
        raise MismatchError
    return value
