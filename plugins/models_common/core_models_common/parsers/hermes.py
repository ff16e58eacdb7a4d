"""The tool-call and reasoning syntaxes of Hermes and Qwen."""

from collections.abc import Mapping
from dataclasses import replace

from core.parsers import JSON_CALLS, CallReader, Layout, Reading, ReasoningSyntax, ToolSyntax

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolSyntax):
    """Each call is `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    markers = (_OPEN, _CLOSE)
    openers = (_OPEN,)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect(_OPEN)
        yield from reader.json_call()
        yield from reader.drop(_CLOSE)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        begin, end = f"{_OPEN}\n", f"\n{_CLOSE}"
        plain = JSON_CALLS.layout(added_tokens)
        return replace(plain, begin=begin, between=f"{end}\n{begin}", end=end)


CALLS = Hermes()
THINK = ReasoningSyntax("<think>", "</think>")
