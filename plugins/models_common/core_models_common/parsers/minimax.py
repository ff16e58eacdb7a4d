"""The tool-call and reasoning syntaxes of MiniMax M2 and M3."""

import re
from collections.abc import Mapping
from typing import Any

from core.parsers import (
    CallReader,
    Layout,
    MismatchError,
    ParameterTags,
    Reading,
    ReasoningSyntax,
    ToolSyntax,
    ValueSchema,
    spell,
    text_until,
)
from core_models_common.parsers.literals import MAX_DEPTH, Sink, dumps, stream_string

_INVOKE, _INVOKE_END = '<invoke name="', "</invoke>"
_M2_BEGIN, _M2_END = "<minimax:tool_call>", "</minimax:tool_call>"
_M2_PARAMETERS = ParameterTags(
    '<parameter name="', '">', "</parameter>", ends=(_INVOKE_END, _M2_END)
)

_NS = "]<]minimax[>["
"""The token that comes before each of M3's tags."""
_M3_BEGIN, _M3_END = f"{_NS}<tool_call>", f"{_NS}</tool_call>"
_TAG_NAME = re.compile(r"[^<>\n]*")
_FORCED_KEY = re.compile(r"(?!invoke$|tool_call$)[\w$@.-]+")
_NATIVE_DEPTH = 4  # deeper values are forced as JSON, which keeps a recursive schema finite


class MinimaxM2(ToolSyntax):
    """Each call is `<invoke name="NAME">`, with a `<parameter name="KEY">` for each value."""

    markers = (_M2_BEGIN, _M2_END)
    openers = (_M2_BEGIN,)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect(_M2_BEGIN)
        while True:
            name = yield from _read_name(reader, _INVOKE)
            yield from _M2_PARAMETERS.read(reader, name)
            yield from reader.drop(_INVOKE_END)
            if (yield from reader.drop(_M2_END)):
                return

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        layout = Layout(
            lambda name: f'{_INVOKE}{name}">\n',
            tail=f"{_INVOKE_END}\n",
            begin=f"{_M2_BEGIN}\n",
            end=_M2_END,
        )
        return _M2_PARAMETERS.apply(layout, added_tokens)


class MinimaxM3(ToolSyntax):
    """Like M2, but a value's tag is its key, and objects and arrays are nested elements."""

    markers = (_NS, "<tool_call>", "</tool_call>")
    openers = (_M3_BEGIN, _NS + _INVOKE)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.take(_M3_BEGIN)
        while True:
            name = yield from _read_name(reader, _NS + _INVOKE)
            yield from reader.spaces()
            if (yield from reader.peek(f"{_NS}<")):
                reader.start(name)
                yield from _read_children(
                    reader, ValueSchema(reader.schemas.get(name, {})), False, 0
                )
            else:
                yield from reader.arguments(name)
            yield from reader.drop(_NS + _INVOKE_END)
            if (yield from reader.drop(_M3_END)):
                return

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f'{_NS}{_INVOKE}{name}">',
            tail=f"{_NS}{_INVOKE_END}\n",
            begin=f"{_M3_BEGIN}\n",
            end=_M3_END,
            arguments=lambda schema: _rule(ValueSchema(schema), added_tokens, _NATIVE_DEPTH),
            write=_write,
            rules=text_until("value", _NS, added_tokens),
        )


def _read_name(reader: CallReader, tag: str) -> Reading[str]:
    yield from reader.expect(tag)
    name = yield from reader.name('">')
    yield from reader.expect('">')
    return name


def _read_children(
    reader: CallReader, schema: ValueSchema, is_array: bool, depth: int
) -> Reading[None]:
    """Read elements, up to their parent's closing tag."""
    if depth > MAX_DEPTH:
        raise MismatchError
    reader.write("[" if is_array else "{")
    comma = ""
    while not (yield from reader.peek(f"{_NS}</")):
        yield from reader.expect(f"{_NS}<")
        key = yield from reader.span(_TAG_NAME)
        yield from reader.expect(">")
        if is_array and key != "item":
            raise MismatchError
        reader.write(comma if is_array else f"{comma}{dumps(key)}: ")
        yield from _read_value(reader, schema.item() if is_array else schema.field(key), depth)
        if not (yield from reader.drop(f"{_NS}</{key}>")):
            raise MismatchError
        yield from reader.spaces()
        comma = ", "
    reader.write("]" if is_array else "}")


def _read_value(reader: CallReader, schema: ValueSchema, depth: int) -> Reading[None]:
    types = schema.types
    json_starts = ('{"', '["', "[{", "[[", *'"' * bool(types))
    if not schema.is_text and (yield from reader.peek(*json_starts)):
        yield from reader.value(_NS)  # see `_rule`
        return
    if types - {"null"} == {"string"} and not (yield from reader.peek(_NS, "null")):
        yield from stream_string(reader, lambda sink: _read_text(reader, sink))
        return
    text = yield from reader.until(_NS)
    if not (tag := (yield from reader.peek(f"{_NS}</", f"{_NS}<item>", f"{_NS}<"))):
        raise MismatchError
    has_children = not tag.endswith("/")
    if text.strip() or not (
        has_children or (types & {"array", "object"} and "string" not in types)
    ):
        reader.write(schema.to_json(text))
        return
    is_array = "array" in types or ("object" not in types and tag.endswith("<item>"))
    yield from _read_children(reader, schema, is_array and tag != f"{_NS}<", depth + 1)


def _read_text(reader: CallReader, sink: Sink) -> Reading[None]:
    yield from reader.stream_until(sink, _NS)
    if not (yield from reader.peek(_NS)):
        raise MismatchError


def _rule(schema: ValueSchema, tokens: Mapping[str, int], depth: int) -> str:
    """Return an expression for what is inside an element that is not a bare string."""
    if depth and schema.is_list:
        return f"({_element_rule('item', schema.item(), tokens, depth - 1)})*"
    fields = schema.fields(_FORCED_KEY) if depth and schema.types == {"object"} else None
    if fields is None:
        return schema.json_rule()
    rules = (
        f"({_element_rule(key, value, tokens, depth - 1)}){'' if required else '?'}"
        for key, value, required in fields
    )
    return " ".join(rules) or '""'


def _element_rule(key: str, schema: ValueSchema, tokens: Mapping[str, int], depth: int) -> str:
    start, end = spell(f"{_NS}<{key}>", tokens), f"{_NS}</{key}>"
    if schema.is_text:
        return f"{start} value {spell(end.removeprefix(_NS), tokens)}"
    if schema.choices and not any("<" in each or each.startswith('"') for each in schema.choices):
        return f"{start} ({' | '.join(spell(each + end, tokens) for each in schema.choices)})"
    return f"{start} {_rule(schema, tokens, depth)} {spell(end, tokens)}"


def _write(value: Any) -> str:
    if not isinstance(value, Mapping | list):
        return value if isinstance(value, str) else dumps(value)
    pairs = value.items() if isinstance(value, Mapping) else (("item", item) for item in value)
    return "".join(f"{_NS}<{key}>{_write(item)}{_NS}</{key}>" for key, item in pairs)


M2_CALLS = MinimaxM2()
M3_CALLS = MinimaxM3()
M3_THINK = ReasoningSyntax("<mm:think>", "</mm:think>", skip="</mm:think>")
"""Left to choose, M3 begins an answer without reasoning with the closing marker alone."""
