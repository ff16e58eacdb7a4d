"""How a family of models writes its reasoning and its tool calls. Plugins provide these."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from core.parsers.calls import CallReader
from core.parsers.lark import json_rule
from core.parsers.reader import Reading


@dataclass(frozen=True)
class ReasoningSyntax:
    start: str
    end: str

    def phase(self, prompt_tail: str) -> Literal["open", "closed", "optional"]:
        """Whether the output begins inside reasoning, cannot reason, or may open it itself."""
        # A marker counts if no other tag follows it, as one would if it were in an earlier turn.
        last_tag = prompt_tail[max(prompt_tail.rfind(self.start[0]), 0) :]
        for marker in (self.start, self.end):
            if last_tag.startswith(marker) or prompt_tail.rstrip().endswith(marker):
                return "open" if marker == self.start else "closed"
        return "optional"


@dataclass(frozen=True)
class Layout:
    """The text of forced calls: `begin`, the calls with `between` between them, and `end`.

    A call is `head(name)`, its arguments and `tail`.
    """

    head: Callable[[str], str]
    _: KW_ONLY
    tail: str = ""
    begin: str = ""
    between: str = ""
    end: str = ""
    arguments: Callable[[Mapping[str, Any]], str] = json_rule
    """Given a tool's schema, a Lark expression for its arguments."""


class ToolSyntax(ABC):
    """One instance serves every request, so it holds no state."""

    markers: tuple[str, ...] = ()
    """Strings that may be special tokens, which the detokenizer must then keep."""
    openers: tuple[str, ...] = ()
    """What begins a call anywhere in the answer."""
    leading_openers: tuple[str, ...] = ()
    """What may begin a call as the answer's first text, and is plain content later."""
    arguments_as_text: bool = False
    """Whether the chat template wants an earlier call's arguments as a string, not a dict."""

    @abstractmethod
    def read(self, reader: CallReader) -> Reading[None]:
        """Reads calls, from an opener that is still unread. It may raise `MismatchError`."""

    @abstractmethod
    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        """How a model with these tokens is made to write calls. `read` must accept the result."""

    def call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"


class _JsonCalls(ToolSyntax):
    leading_openers = ("[",)

    def read(self, reader: CallReader) -> Reading[None]:
        return reader.json_calls(offered_only=True)

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ',
            tail="}",
            begin="[",
            between=", ",
            end="]",
        )


JSON_CALLS: ToolSyntax = _JsonCalls()
"""For forced calls by a model with no syntax of its own: an array of names and arguments."""
