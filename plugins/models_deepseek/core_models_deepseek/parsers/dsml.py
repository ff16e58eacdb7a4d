"""DSML, the tool-call syntax of DeepSeek V3.2 and V4."""
# ruff: noqa: RUF001

from collections.abc import Mapping

from core.parsers import CallReader, Layout, ParameterTags, Reading, ToolSyntax

_DSML = "｜DSML｜"
_INVOKE, _INVOKE_END = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"


class Dsml(ToolSyntax):
    """Each call is an XML-like element, with a child for each parameter: a bare string, or JSON."""

    markers = (_DSML,)

    def __init__(self, block: str) -> None:
        """`block` is the name of the element that holds the calls."""
        self._begin, self._end = f"<{_DSML}{block}>", f"</{_DSML}{block}>"
        self.openers = (self._begin, _INVOKE)
        self._parameters = ParameterTags(
            f'<{_DSML}parameter name="',
            '" string="true">',
            f"</{_DSML}parameter>",
            json_middle='" string="false">',
            ends=(_INVOKE_END, self._end),
        )

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.take(self._begin)
        while True:
            yield from reader.expect(_INVOKE)
            name = yield from reader.name('">')
            yield from reader.expect('">')
            yield from self._parameters.read(reader, name)
            yield from reader.drop(_INVOKE_END)
            if (yield from reader.drop(self._end)):
                return

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        layout = Layout(
            lambda name: f'{_INVOKE}{name}">\n',
            tail=f"{_INVOKE_END}\n",
            begin=f"{self._begin}\n",
            end=self._end,
        )
        return self._parameters.apply(layout, added_tokens)


CALLS = Dsml("function_calls")
V4_CALLS = Dsml("tool_calls")
