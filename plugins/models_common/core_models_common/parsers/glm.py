"""The tool-call syntax of GLM-4.5 and later."""

from collections.abc import Mapping

from core.parsers import CallReader, Layout, MismatchError, ParameterTags, Reading, ToolSyntax

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(ToolSyntax):
    """Each call is `<tool_call>NAME`, then an `<arg_key>` and an `<arg_value>` for each value."""

    markers = (_OPEN, _CLOSE, _KEY, _KEY_END, _VALUE, _VALUE_END)
    openers = (_OPEN,)

    def __init__(self, gap: str) -> None:
        """`gap` is forced between tags: a newline until GLM-4.6, then nothing. Both are read."""
        self._gap = gap
        middle = _KEY_END + gap + _VALUE
        self._parameters = ParameterTags(_KEY, middle, _VALUE_END, ends=(_CLOSE,), after=gap)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect(_OPEN)
        spaced = yield from reader.peek(" ")
        name = yield from reader.name("\n", _KEY, _CLOSE, "{")
        if spaced and name not in reader.schemas:  # a word of a sentence about the tags
            raise MismatchError
        yield from self._parameters.read(reader, name)
        yield from reader.drop(_CLOSE)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        layout = Layout(lambda name: f"{_OPEN}{name}{self._gap}", tail=_CLOSE, between=self._gap)
        return self._parameters.apply(layout, added_tokens)


GLM45_CALLS = Glm("\n")
GLM47_CALLS = Glm("")
