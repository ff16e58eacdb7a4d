"""Harmony, the format of gpt-oss: a turn is several messages, each on a named channel."""

from collections.abc import Mapping

from core.parsers import CallReader, Layout, Reading, ReasoningSyntax, ToolSyntax

_CHANNEL, _MESSAGE, _JSON = "<|channel|>", "<|message|>", "<|constrain|>json"
_NEXT, _CALL = "<|end|><|start|>assistant", "<|call|>"
_FUNCTIONS = "functions."
_HEADER_WORDS = (" ", _CHANNEL, "commentary", "analysis", "<|constrain|>", "json", "code")

THINK = ReasoningSyntax(
    start=f"{_CHANNEL}analysis{_MESSAGE}",
    end=_NEXT,
    skip=f"{_CHANNEL}final{_MESSAGE}",
    headers=(f"{_CHANNEL}commentary{_MESSAGE}", f"{_CHANNEL}final {_JSON}{_MESSAGE}", "<|end|>"),
)
"""Commentary with no recipient is for the user, so it is content. `<|end|>` ends no turn."""


class Harmony(ToolSyntax):
    """A call is a message of JSON to `functions.NAME`, named before or after the channel."""

    markers = (_CHANNEL, _MESSAGE, _JSON, _NEXT)
    openers = (f"{_CHANNEL}commentary to=", f"{_CHANNEL}analysis to=")
    leading_openers = (f"to={_FUNCTIONS}",)
    stop_tokens = (_CALL,)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect(*self.openers, "to=")
        yield from reader.take(_FUNCTIONS)
        name = yield from reader.name(f" {_JSON}", _CHANNEL)
        while (yield from reader.take(*_HEADER_WORDS)):
            pass
        yield from reader.expect(_MESSAGE)
        yield from reader.arguments(name)
        yield from reader.drop(_CALL, _NEXT)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f"{self.openers[0]}{_FUNCTIONS}{name} {_JSON}{_MESSAGE}", between=_NEXT
        )


CALLS = Harmony()
