"""Nested values that are written much like JSON, as Gemma 4 and Python write them."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from core.parsers import CallReader, MismatchError, Reading, ValueSchema

MAX_DEPTH = 64
"""Readers recurse, and a model could nest beyond Python's limit."""

_BRACKETS = {"[": "]", "(": ")"}
_WORD = re.compile(r"[^,\]})<\n]*")
_BARE_KEY = re.compile(r"[^:=,{}\[\]()<\"'\n]*")

Sink = Callable[[str], object]


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def stream_string(reader: CallReader, read: Callable[[Sink], Reading[None]]) -> Reading[None]:
    """Add the text that `read` passes to its sink to the arguments, as a JSON string."""
    reader.write('"')
    yield from read(lambda text: reader.write(dumps(text)[1:-1]))
    reader.write('"')


class LiteralReader(ABC):
    """Streams objects, arrays, strings and bare words as JSON. Subclasses say how strings look."""

    quotes: tuple[str, ...]
    """What may open a string, the longest first."""

    @abstractmethod
    def string(self, reader: CallReader, quote: str, sink: Sink) -> Reading[None]:
        """Pass on a string's text, and read its closing quote. The opening one has been read."""

    def key(self, reader: CallReader, separator: str) -> Reading[str]:
        """Read a key, quoted or bare, and the separator after it."""
        pieces: list[str] = []
        yield from reader.spaces()
        if quote := (yield from reader.take(*self.quotes)):
            yield from self.string(reader, quote, pieces.append)
        else:
            pieces.append((yield from reader.span(_BARE_KEY)).rstrip())
        yield from reader.expect(separator)
        return "".join(pieces)

    def members(
        self,
        reader: CallReader,
        schema: ValueSchema,
        separator: str,
        end: str,
        first_key: str | None = None,
        depth: int = 0,
    ) -> Reading[None]:
        """Read an object's members and its `end`. The caller may have read the first key."""
        reader.write("{")
        key, comma = first_key, ""
        while key is not None or not (yield from reader.drop(end)):
            key = (yield from self.key(reader, separator)) if key is None else key
            reader.write(f"{comma}{dumps(key)}: ")
            yield from self.value(reader, schema.field(key), depth + 1)
            key, comma = None, ", "
            if (yield from reader.expect(",", end)) == end:
                break
        reader.write("}")

    def value(self, reader: CallReader, schema: ValueSchema, depth: int) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise MismatchError
        yield from reader.spaces()
        opener = yield from reader.take(*self.quotes, "{", *_BRACKETS)
        if opener == "{":
            yield from self.members(reader, schema, ":", "}", depth=depth)
        elif opener in _BRACKETS:
            yield from self._items(reader, schema.item(), _BRACKETS[opener], depth)
        elif opener and ("string" in schema.types or not schema.types):
            yield from stream_string(reader, lambda sink: self.string(reader, opener, sink))
        elif opener:  # a model may quote a number, as some templates do
            pieces: list[str] = []
            yield from self.string(reader, opener, pieces.append)
            reader.write(schema.to_json("".join(pieces)))
        elif (word := (yield from reader.span(_WORD)).strip()) and (yield from reader.ahead(1)):
            reader.write(schema.to_json(word))
        else:
            raise MismatchError

    def _items(self, reader: CallReader, item: ValueSchema, end: str, depth: int) -> Reading[None]:
        reader.write("[")
        comma = ""
        while not (yield from reader.drop(end)):
            reader.write(comma)
            yield from self.value(reader, item, depth + 1)
            comma = ", "
            if (yield from reader.expect(",", end)) == end:
                break
        reader.write("]")


def separated(members: Sequence[tuple[str, bool]], comma: str) -> str:
    """Return a Lark expression for these members in order, with `comma` between those present.

    Each is an expression, and whether it is required.
    """

    def following(rest: Sequence[tuple[str, bool]]) -> str:
        return " ".join(f"({comma} {rule}){'' if required else '?'}" for rule, required in rest)

    def at_least_one(some: Sequence[tuple[str, bool]]) -> str:
        if len(some) == 1:
            return some[0][0]
        left, right = some[: len(some) // 2], some[len(some) // 2 :]
        return f"({at_least_one(left)} {following(right)} | {at_least_one(right)})"

    first = next((i for i, (_, required) in enumerate(members) if required), None)
    if first is None:
        return f"({at_least_one(members)})?" if members else '""'
    before = " ".join(f"({rule} {comma})?" for rule, _ in members[:first])
    return f"{before} {members[first][0]} {following(members[first + 1 :])}"
