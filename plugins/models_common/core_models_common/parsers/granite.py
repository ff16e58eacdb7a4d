"""The syntaxes of Granite 3, and the tool calls of Phi-4-mini, which are alike."""

from collections.abc import Mapping
from dataclasses import replace

from core.parsers import JSON_CALLS, CallReader, Layout, Reading, ReasoningSyntax, ToolSyntax


class MarkedArray(ToolSyntax):
    """Calls are a JSON array of names and arguments, after a marker that models often leave out."""

    leading_openers = ("[",)

    def __init__(self, openers: tuple[str, ...], closers: tuple[str, ...], end: str = "") -> None:
        """The first opener and `end` are forced. Any of them, and of the closers, is read."""
        self.openers, self._closers, self._end = openers, closers, end
        self.markers = (*openers, *closers)

    def read(self, reader: CallReader) -> Reading[None]:
        marked = yield from reader.take(*self.openers)
        yield from reader.spaces()
        if (yield from reader.peek("{")):
            yield from reader.json_call()
        else:
            yield from reader.json_calls(offered_only=not marked)
        yield from reader.drop(*self._closers)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        plain = JSON_CALLS.layout(added_tokens)
        return replace(plain, begin=f"{self.openers[0]}[", end=f"]{self._end}")


CALLS = MarkedArray(("<|tool_call|>", "<tool_call>"), ("</tool_call>",))
PHI_CALLS = MarkedArray(("<|tool_call|>", "functools"), ("<|/tool_call|>",), "<|/tool_call|>")
THINK = ReasoningSyntax("<think>", "</think>", answer=("<response>", "</response>"))
