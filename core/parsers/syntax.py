"""How a model family writes its reasoning and tool calls. Plugins provide the instances."""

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
    """The two markers that enclose a model's reasoning."""

    start: str
    end: str
    skip: str = ""
    """The marker, if any, with which the model may begin an answer that has no reasoning."""
    _: KW_ONLY
    answer: tuple[str, str] | None = None
    """The two markers, if any, that enclose the answer after reasoning."""
    headers: tuple[str, ...] = ()
    """For a model whose turn is several messages, the markers between them. They are dropped
    wherever they come, and reasoning may then start again."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Every marker, the longest first."""
        every = {self.start, self.end, self.skip, *(self.answer or ()), *self.headers} - {""}
        return tuple(sorted(every, key=lambda marker: (-len(marker), marker)))

    def phase(self, prompt_tail: str) -> Literal["open", "closed", "optional"]:
        """Tell whether the prompt opened reasoning, closed it, or leaves it to the model."""
        # Only the prompt's last tag counts. A marker in an earlier turn has other tags after it.
        last_tag = prompt_tail.rfind(self.start[0])
        # Among headers, `end` also comes before a whole new turn, so it tells nothing.
        for marker in filter(None, (self.start, "" if self.headers else self.end, self.skip)):
            found = prompt_tail.rfind(marker)
            if 0 <= found <= last_tag < found + len(marker) or prompt_tail.rstrip().endswith(
                marker
            ):
                return "open" if marker == self.start else "closed"
        return "optional"


@dataclass(frozen=True)
class Layout:
    """The text around forced tool calls, from which their grammar is built.

    The output is `begin`, the calls separated by `between`, and `end`. Each call is `head(name)`,
    its arguments, and `tail`.
    """

    head: Callable[[str], str]
    _: KW_ONLY
    tail: str = ""
    begin: str = ""
    between: str = ""
    end: str = ""
    arguments: Callable[[Mapping[str, Any]], str] = json_rule
    """Given a tool's schema, a Lark expression for its arguments."""
    write: Callable[[Mapping[str, Any]], str] | None = None
    """If the arguments are not JSON: given them, their text."""
    rules: str = ""
    """Lark rules and terminals that the expressions of `arguments` refer to."""


class ToolSyntax(ABC):
    """A format of tool calls. One instance serves every request, so it must hold no state."""

    markers: tuple[str, ...] = ()
    """Strings that may be special tokens, which the detokenizer must then keep."""
    openers: tuple[str, ...] = ()
    """Strings that begin a call anywhere in the answer."""
    leading_openers: tuple[str, ...] = ()
    """Strings that may begin a call only at the start of the answer, and are content elsewhere."""
    arguments_as_text: bool = False
    """Whether the chat template wants an earlier call's arguments as a string, not a dict."""
    stop_tokens: tuple[str, ...] = ()
    """Tokens that end a turn of calls, whether or not the checkpoint lists them."""

    @abstractmethod
    def read(self, reader: CallReader) -> Reading[None]:
        """Read calls, starting at an opener that is still unread. It may raise `MismatchError`."""

    @abstractmethod
    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        """Return the layout of forced calls for this tokenizer. `read` must be able to parse it."""

    def call_id(self) -> str:
        """Return a new id for a call."""
        return f"call_{secrets.token_hex(12)}"

    def history_id(self, name: str, number: int) -> str | None:
        """Return the id for a conversation's `number`th call, if the model needs its own kind."""
        return None


class _JsonCalls(ToolSyntax):
    """Calls as a JSON array of objects, each with a name and arguments."""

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
"""The syntax for a model that has none of its own: a JSON array of names and arguments."""
