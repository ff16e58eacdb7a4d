"""Tool calls as a Python list, which Llama 4, Llama 3.2's small models and others write."""

import re
from collections.abc import Mapping
from typing import Any

from core.parsers import CallReader, Layout, MismatchError, Reading, ToolSyntax, ValueSchema
from core_models_common.parsers.literals import LiteralReader, Sink, dumps, separated

_START, _END, _TAG = "<|python_start|>", "<|python_end|>", "<|python_tag|>"
_KEYWORD = re.compile(r"[\w-]+")
_HEX = re.compile(r"[0-9a-fA-F]+")
_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}
_DIGITS = {"x": 2, "u": 4, "U": 8}


class _PythonLiterals(LiteralReader):
    """Python's literals, and JSON's."""

    quotes = ('"""', "'''", '"', "'")

    def string(self, reader: CallReader, quote: str, sink: Sink) -> Reading[None]:
        while True:
            yield from reader.stream_until(sink, quote, "\\")
            if (yield from reader.expect(quote, "\\")) == quote:
                return
            if escape := (yield from reader.take(*_ESCAPES)):
                sink(_ESCAPES[escape])
            elif (code := (yield from _code_point(reader))) is None:
                sink("\\")
            elif 0xD800 <= code < 0xDC00 and (yield from reader.take("\\")):  # a pair, as in JSON
                pair = chr(code) + chr((yield from _code_point(reader)) or 0xFFFD)
                sink(pair.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            else:
                sink(chr(code).encode(errors="replace").decode())


def _code_point(reader: CallReader) -> Reading[int | None]:
    """Read what follows the backslash in an escape such as `\\u00e9`, if one is next."""
    kind = yield from reader.peek(*_DIGITS)
    digits = (yield from reader.ahead(1 + _DIGITS[kind]))[1:] if kind else ""
    if not _HEX.fullmatch(digits) or len(digits) < _DIGITS[kind] or int(digits, 16) > 0x10FFFF:
        return None
    yield from reader.take(kind + digits)
    return int(digits, 16)


class Pythonic(ToolSyntax):
    """Calls are `[NAME(key="text", count=1), ...]`, perhaps between two special tokens."""

    markers = (_START, _END, _TAG)
    openers = (_START, _TAG)
    leading_openers = ("[",)

    def read(self, reader: CallReader) -> Reading[None]:
        marked = yield from reader.take(*self.openers)
        yield from reader.expect("[")
        while True:
            yield from _read_call(reader, offered_only=not marked)
            if (yield from reader.drop("]")):
                break
            yield from reader.expect(",")
            yield from reader.take(" ")
        yield from reader.drop(_END)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f"{name}(",
            tail=")",
            begin="[",
            between=", ",
            end="]",
            arguments=_rule,
            write=lambda arguments: ", ".join(f"{k}={_write(v)}" for k, v in arguments.items()),
        )


def _read_call(reader: CallReader, offered_only: bool) -> Reading[None]:
    name = yield from reader.name("(")
    if offered_only and name not in reader.schemas:
        raise MismatchError
    yield from reader.expect("(")
    yield from reader.spaces()
    if (yield from reader.take("**")):  # see `_rule`
        yield from reader.arguments(name)
        yield from reader.drop(")")
        return
    literals = _PythonLiterals()
    # Text such as "[search(the web)]" is no call, so the first keyword is read before one starts.
    key = None if (yield from reader.peek(")")) else (yield from literals.key(reader, "="))
    reader.start(name)
    yield from literals.members(reader, ValueSchema(reader.schemas.get(name, {})), "=", ")", key)


def _rule(schema: Mapping[str, Any]) -> str:
    """Values are forced as JSON. So is the whole, if the schema ties the parameters together."""
    if (fields := ValueSchema(schema).fields(_KEYWORD)) is None:
        return f'"**" {ValueSchema(schema).json_rule()}'
    boolean = '("True" | "False")'
    members = [
        (f"{dumps(key + '=')} {boolean if value.is_boolean else value.json_rule()}", required)
        for key, value, required in fields
    ]
    return separated(members, '", "')


def _write(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else dumps(value)


CALLS = Pythonic()
