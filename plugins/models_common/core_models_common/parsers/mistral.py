"""The tool-call and reasoning syntaxes of Mistral."""

import re
import secrets
import string
from collections.abc import Mapping
from dataclasses import replace

from core.parsers import JSON_CALLS, CallReader, Layout, Reading, ReasoningSyntax, ToolSyntax

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_TEXT = re.compile(r"[\w-]*")


class Mistral(ToolSyntax):
    """Calls are `[TOOL_CALLS]` and a JSON array, or since Small 3.2
    `[TOOL_CALLS]NAME[ARGS]{...}`."""

    markers = (_CALLS, _ID, _ARGS)
    openers = (_CALLS,)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect(_CALLS)
        if not (yield from reader.peek(*(name + _ARGS for name in reader.schemas))):
            yield from reader.spaces()
            if (yield from reader.peek("[")):
                yield from reader.json_calls()
                return
        name = yield from reader.name(_ARGS)
        if (yield from reader.take(_ID)):
            yield from reader.span(_ID_TEXT)
        yield from reader.take(_ARGS)
        yield from reader.arguments(name)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        if _ARGS in added_tokens:
            return Layout(lambda name: f"{_CALLS}{name}{_ARGS}")
        return replace(JSON_CALLS.layout(added_tokens), begin=f"{_CALLS}[")

    def call_id(self) -> str:
        """Mistral's templates accept only ids of nine letters and digits."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


CALLS = Mistral()
THINK = ReasoningSyntax("[THINK]", "[/THINK]")
