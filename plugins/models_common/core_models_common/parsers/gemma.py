"""The tool-call and reasoning syntaxes of Gemma 4."""

import json
import re
from collections.abc import Mapping
from typing import Any

from core.parsers import (
    CallReader,
    Layout,
    Reading,
    ReasoningSyntax,
    ToolSyntax,
    ValueSchema,
    spell,
    text_until,
)
from core_models_common.parsers.literals import LiteralReader, Sink, dumps, separated

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_KEY = re.compile(r"[\w$@.-]+")
_NATIVE_DEPTH = 4  # deeper values are forced as JSON, which keeps a recursive schema finite
_MAX_RULE_CHARS = 100_000  # `separated` repeats rules, so they multiply with depth


class _GemmaLiterals(LiteralReader):
    """Keys are bare, and strings have no escapes. JSON is read too, as a grammar may force it."""

    quotes = (_QUOTE, '"')

    def string(self, reader: CallReader, quote: str, sink: Sink) -> Reading[None]:
        if quote == _QUOTE:
            yield from reader.stream_until(sink, _QUOTE)
            yield from reader.expect(_QUOTE)
            return
        pieces = [(yield from reader.until('"', "\\"))]
        while (yield from reader.take("\\")):
            escaped = yield from reader.take((yield from reader.ahead(1)))
            pieces += ["\\", escaped, (yield from reader.until('"', "\\"))]
        yield from reader.expect('"')
        text = json.loads(ValueSchema({}).to_json(f'"{"".join(pieces)}"'))
        sink(text.encode(errors="replace").decode())  # an escape may be half a surrogate pair


class Gemma4(ToolSyntax):
    """Each call is `<|tool_call>call:NAME{key:<|"|>text<|"|>,count:1}<tool_call|>`."""

    markers = (_OPEN, _CLOSE, _QUOTE)
    openers = (_OPEN,)
    stop_tokens = ("<|tool_response>",)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect(_OPEN)
        yield from reader.expect("call:")
        name = yield from reader.name("{")
        yield from reader.expect("{")
        reader.start(name)
        schema = ValueSchema(reader.schemas.get(name, {}))
        yield from _GemmaLiterals().members(reader, schema, ":", "}")
        yield from reader.drop(_CLOSE)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f"{_OPEN}call:{name}",
            tail=_CLOSE,
            arguments=lambda schema: _rule(ValueSchema(schema), added_tokens, _NATIVE_DEPTH),
            write=_write,
            rules=text_until("value", _QUOTE, added_tokens),
        )


def _rule(schema: ValueSchema, tokens: Mapping[str, int], depth: int) -> str:
    if schema.is_text:
        or_null = ' | "null"' if "null" in schema.types else ""
        return f"({spell(_QUOTE, tokens)} value{or_null})"
    if schema.choices and not any("<" in each for each in schema.choices):
        return f"({' | '.join(spell(_QUOTE + each + _QUOTE, tokens) for each in schema.choices)})"
    if depth and schema.is_list:
        item = _rule(schema.item(), tokens, depth - 1)
        return f'"[" ({item} ("," {item})*)? "]"'
    if depth and (fields := schema.fields(_KEY)) is not None:
        # The template sorts keys, so that is the order that the model knows.
        members = [
            (f"{dumps(key + ':')} {_rule(value, tokens, depth - 1)}", required)
            for key, value, required in sorted(fields, key=lambda field: field[0].lower())
        ]
        if len(rule := separated(members, '","')) <= _MAX_RULE_CHARS:
            return f'"{{" {rule} "}}"'
    return schema.json_rule()


def _write(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else dumps(value)


CALLS = Gemma4()
THINK = ReasoningSyntax("<|channel>thought", "<channel|>")
