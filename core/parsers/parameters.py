"""Arguments that are written as one XML-like element for each parameter."""

import json
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

from core.parsers.calls import CallReader
from core.parsers.lark import spell, text_until
from core.parsers.reader import MismatchError, Reading, Sink
from core.parsers.schemas import ValueSchema
from core.parsers.syntax import Layout

_KEY = re.compile(r'[^"<>\n]*')
_BETWEEN_TAGS = re.compile(r"(?<=>)\n?(?=<)")


@dataclass(frozen=True)
class ParameterTags:
    """A syntax for a call's arguments, in which each is `open` KEY `middle` VALUE `close`.

    A string is bare and any other value is JSON, so the tool's schema tells `"1"` from `1`.
    Newlines around the tags are forced as they are given here, and optional when read.
    """

    open: str
    middle: str
    close: str
    _: KW_ONLY
    ends: tuple[str, ...]
    """The tags that may follow the last parameter."""
    after: str = "\n"
    """The whitespace after each parameter."""
    json_middle: str = ""
    """If the model marks the values that are not strings, what it writes in place of `middle`."""
    unclosed: tuple[str, ...] = ()
    """Text that ends a value even if the model forgot `close`."""

    def read(self, reader: CallReader, name: str) -> Reading[None]:
        """Read parameters as the arguments of a new call, up to one of `ends`."""
        yield from reader.spaces()
        if (yield from reader.peek("{")):  # see `_rule`
            yield from reader.arguments(name)
            return
        if not (yield from reader.peek(self.open, *self.ends)):
            raise MismatchError
        reader.start(name)
        reader.write("{")
        schema, comma = ValueSchema(reader.schemas.get(name, {})), ""
        while (yield from reader.take(self.open)):
            key = yield from reader.span(_KEY)
            is_json = yield from self._read_middle(reader)
            reader.write(f"{comma}{_dumps(key)}: ")
            yield from self._read_value(reader, schema.field(key), is_json)
            yield from reader.spaces()
            comma = ", "
        if not (yield from reader.peek(*self.ends)):
            raise MismatchError
        reader.write("}")

    def apply(self, layout: Layout, added_tokens: Mapping[str, int]) -> Layout:
        """Return the layout, with arguments in this form."""
        rule = partial(self._rule, tokens=added_tokens)
        rules = text_until("value", self.close, added_tokens)
        return replace(layout, arguments=rule, write=self._write, rules=rules)

    def _read_middle(self, reader: CallReader) -> Reading[bool]:
        if self.json_middle:
            unmarked = self.middle[0] + self.middle[-1]
            found = yield from reader.expect(self.middle, self.json_middle, unmarked)
            return found == self.json_middle
        for tag in _BETWEEN_TAGS.split(self.middle.rstrip("\n")):
            yield from reader.expect(tag)
        if self.middle.endswith("\n"):
            yield from reader.take("\n")
        return False

    def _read_value(self, reader: CallReader, schema: ValueSchema, is_json: bool) -> Reading[None]:
        """Stream a value that can only be a string. Collect any other, and then give it a type."""
        first = yield from reader.ahead(1)
        if self.json_middle:  # the model's own word counts, unless the schema contradicts it
            only_text = schema.types == {"string"} and first != '"'
            is_text = only_text if is_json else "string" in schema.types or not schema.types
        else:
            null = "null" in schema.types and (yield from reader.peek("null", "None"))
            quoted = first == '"' and not schema.is_text
            is_text = schema.types - {"null"} == {"string"} and not (null or quoted)
        if is_text:
            reader.write('"')
            yield from self._scan(reader, lambda text: reader.write(_dumps(text)[1:-1]))
            reader.write('"')
        else:
            pieces: list[str] = []
            yield from self._scan(reader, pieces.append)
            reader.write((ValueSchema({}) if is_json else schema).to_json("".join(pieces)))

    def _scan(self, reader: CallReader, sink: Sink) -> Reading[None]:
        """Pass on a value's text. A closing tag that no other tag follows is part of it."""
        closes = (self.close, self.close.lstrip("\n"))
        while True:
            yield from reader.stream_until(sink, *closes, *self.unclosed)
            if not (close := (yield from reader.take(*closes))):
                if (yield from reader.peek(*self.unclosed)):
                    return
                raise MismatchError
            gap = yield from reader.spaces()
            if not (yield from reader.ahead(1)) or (yield from reader.peek(self.open, *self.ends)):
                return
            sink(close + gap)

    def _rule(self, schema: Mapping[str, Any], tokens: Mapping[str, int]) -> str:
        after = spell(self.after, tokens)
        if schema == {"type": "object"} and not self.json_middle:
            start, middle = spell(self.open, tokens), spell(self.middle, tokens)
            return f"({start} /[\\w.-]+/ {middle} value {after})*"
        if (fields := ValueSchema(schema).fields(_KEY)) is None:
            return f"{ValueSchema(schema).json_rule()} {after}"  # the only way to tie them together
        rules = (
            f"({self._parameter_rule(key, value, tokens)} {after}){'' if required else '?'}"
            for key, value, required in fields
        )
        return " ".join(rules) or '""'

    def _parameter_rule(self, key: str, schema: ValueSchema, tokens: Mapping[str, int]) -> str:
        bare = spell(self.open + key + self.middle, tokens)
        if schema.is_text and (schema.types == {"string"} or not self.json_middle):
            return f"{bare} value"
        choices = schema.choices
        if choices and not any("<" in each or each.startswith('"') for each in choices):
            return f"{bare} ({' | '.join(spell(each + self.close, tokens) for each in choices)})"
        start = spell(self.open + key + (self.json_middle or self.middle), tokens)
        return f"{start} {schema.json_rule()} {spell(self.close, tokens)}"

    def _write(self, arguments: Mapping[str, Any]) -> str:
        def element(key: str, value: Any) -> str:
            if isinstance(value, str):
                return self.open + key + self.middle + value
            return self.open + key + (self.json_middle or self.middle) + _dumps(value)

        return "".join(element(*each) + self.close + self.after for each in arguments.items())


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
