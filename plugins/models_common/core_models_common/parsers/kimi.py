"""The tool-call syntax of Kimi K2."""

import json
import re
from collections.abc import Mapping

from core.parsers import CallReader, Layout, Reading, ToolSyntax, json_rule, spell

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_BEGIN, _ARGUMENTS, _END = (
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
)
_FUNCTIONS = "functions."
_NUMBER = re.compile(r"[0-9]*")


class KimiK2(ToolSyntax):
    """Each call is its id, `functions.NAME:N`, and then JSON. N counts the conversation's calls."""

    markers = (_SECTION, _SECTION_END, _BEGIN, _ARGUMENTS, _END)
    openers = (_SECTION, _BEGIN)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.take(_SECTION)
        while True:
            yield from reader.expect(_BEGIN)
            yield from reader.spaces()
            yield from reader.take(_FUNCTIONS)
            name = yield from reader.name(":")
            if (yield from reader.take(":")):
                yield from reader.span(_NUMBER)
            else:  # a tool that is not in the request, whose name was read with its number
                name = re.sub(r"(?<=.):[0-9]+$", "", name)
            yield from reader.expect(_ARGUMENTS)
            yield from reader.arguments(name)
            yield from reader.drop(_END)
            if (yield from reader.drop(_SECTION_END)):
                return

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        separator = spell(_ARGUMENTS, added_tokens)
        return Layout(
            lambda name: f"{_BEGIN}{_FUNCTIONS}{name}:",
            tail=_END,
            begin=_SECTION,
            end=_SECTION_END,
            arguments=lambda schema: f"/[0-9]{{1,5}}/ {separator} {json_rule(schema)}",
            write=lambda arguments: f"0{_ARGUMENTS}{json.dumps(arguments, ensure_ascii=False)}",
        )

    def history_id(self, name: str, number: int) -> str:
        """Only its id names a call's tool, and the model copies the ids that it sees."""
        return f"{_FUNCTIONS}{name}:{number}"


CALLS = KimiK2()
