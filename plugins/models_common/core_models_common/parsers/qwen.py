"""The XML tool-call syntax of Qwen3-Coder, Qwen3.5 and later, and Nemotron 3."""

from collections.abc import Mapping

from core.parsers import CallReader, Layout, ParameterTags, Reading, ToolSyntax

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETERS = ParameterTags(
    "<parameter=",
    ">\n",
    "\n</parameter>",
    ends=(_FUNCTION_END, _CLOSE),
    unclosed=(f"\n{_FUNCTION_END}\n{_CLOSE}",),
)


class QwenXml(ToolSyntax):
    """Each call is `<function=NAME>` in `<tool_call>`, with a `<parameter=KEY>` for each value."""

    markers = (_OPEN, _CLOSE)
    openers = (_OPEN, _FUNCTION)  # Qwen3-Coder often leaves out the first

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.take(_OPEN)
        yield from reader.expect(_FUNCTION)
        name = yield from reader.name(">")
        yield from reader.expect(">")
        yield from _PARAMETERS.read(reader, name)
        yield from reader.drop(_FUNCTION_END)
        yield from reader.drop(_CLOSE)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        layout = Layout(
            lambda name: f"{_OPEN}\n{_FUNCTION}{name}>\n",
            tail=f"{_FUNCTION_END}\n{_CLOSE}",
            between="\n",
        )
        return _PARAMETERS.apply(layout, added_tokens)


CALLS = QwenXml()
