"""The tool-call and reasoning syntaxes of DeepSeek V3, R1 and V3.1."""
# ruff: noqa: RUF001

from abc import abstractmethod
from collections.abc import Mapping

from core.parsers import CallReader, Layout, Reading, ReasoningSyntax, ToolSyntax

_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class _MarkedCalls(ToolSyntax):
    """The special tokens around calls, which these models share. Subclasses read what is inside."""

    markers = (_CALLS_BEGIN, _CALLS_END, _BEGIN, _SEP, _END)
    openers = (_CALLS_BEGIN, _BEGIN)
    arguments_as_text = True

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.take(_CALLS_BEGIN)
        while True:
            yield from reader.expect(_BEGIN)
            yield from self._read_body(reader)
            yield from reader.drop(_END)
            if (yield from reader.drop(_CALLS_END)):
                return

    @abstractmethod
    def _read_body(self, reader: CallReader) -> Reading[None]: ...


class DeepseekV3(_MarkedCalls):
    """In V3 and R1, a call is `function`, a separator, the name, and JSON in a code fence."""

    def _read_body(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("function")
        yield from reader.expect(_SEP)
        name = yield from reader.name("\n```json\n")
        yield from reader.spaces()
        yield from reader.take("```json", "```")
        yield from _read_arguments(reader, name)
        yield from reader.drop("```")

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f"{_BEGIN}function{_SEP}{name}\n```json\n",
            tail=f"\n```{_END}",
            begin=_CALLS_BEGIN,
            between="\n",
            end=_CALLS_END,
        )


class DeepseekV31(_MarkedCalls):
    """In V3.1, a call is the name, a separator, and JSON."""

    def _read_body(self, reader: CallReader) -> Reading[None]:
        name = yield from reader.name(_SEP)
        yield from reader.expect(_SEP)
        yield from _read_arguments(reader, name)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f"{_BEGIN}{name}{_SEP}", tail=_END, begin=_CALLS_BEGIN, end=_CALLS_END
        )


def _read_arguments(reader: CallReader, name: str) -> Reading[None]:
    yield from reader.spaces()
    if (yield from reader.peek("```", _END)):
        reader.start(name)
        reader.write("{}")
    else:
        yield from reader.arguments(name)


V3_CALLS = DeepseekV3()
V31_CALLS = DeepseekV31()
THINK = ReasoningSyntax("<think>", "</think>")
"""R1 always reasons, and V3.1 only if asked. The prompt's end tells which, so they share this."""
