"""Puts tools, and the calls and results in a conversation, into the form that a template takes.

Many templates know nothing of them. Those get them as plain text, and so drop nothing.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from core.errors import InvalidRequestError
from core.parsers import JSON_CALLS, ToolSyntax

Message = dict[str, Any]
Tool = Mapping[str, Any]


def lists_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", template))


class ToolWriter:
    def __init__(self, template: str, syntax: ToolSyntax | None, added: Mapping[str, int]) -> None:
        self._syntax = syntax or JSON_CALLS
        self._layout = self._syntax.layout(added)
        self._lists_tools, self._writes_calls = lists_tools(template), "tool_calls" in template
        self._wants_null = bool(re.search(r"content['\"]?\]? is none", template))

    def adapt(
        self, messages: list[Message], tools: Sequence[Tool] | None
    ) -> tuple[list[Message], list[Tool] | None]:
        """The messages and tools to render."""
        messages = [self._message(message) for message in messages]
        if not tools or self._lists_tools:
            return messages, list(tools) if tools else None
        listing = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
        example = self._calls([("NAME", '{"PARAMETER": "VALUE"}')])
        offer = f"You can call these tools:\n{listing}\n\nTo call one, answer with:\n{example}"
        if messages[0]["role"] in ("system", "developer"):
            first, *rest = messages
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest], None
        return [{"role": "system", "content": offer}, *messages], None

    def _message(self, message: Message) -> Message:
        if message["role"] == "tool" and not self._writes_calls:
            return {"role": "user", "content": f"The tool returned:\n{message['content']}"}
        if not (calls := message.pop("tool_calls", None)):
            return message
        try:
            named = [(c["function"]["name"], c["function"].get("arguments") or {}) for c in calls]
        except (TypeError, KeyError, AttributeError):
            problem = 'Each of tool_calls needs a "function" with a "name" and "arguments".'
            raise InvalidRequestError(problem, "messages") from None
        texts = [(name, a if isinstance(a, str) else _dumps(a)) for name, a in named]
        if not self._writes_calls:
            return message | {"content": f"{message['content']}\n{self._calls(texts)}".lstrip()}
        written = [
            {"type": "function", **call, "function": {"name": name, "arguments": self._form(text)}}
            for call, (name, text) in zip(calls, texts, strict=True)
        ]
        content = message["content"] or (None if self._wants_null else "")
        return message | {"content": content, "tool_calls": written}

    def _form(self, arguments: str) -> Any:
        if not self._syntax.arguments_as_text:
            with suppress(ValueError, RecursionError):  # the call was cut short
                return json.loads(arguments)
        return arguments

    def _calls(self, calls: list[tuple[str, str]]) -> str:
        form = self._layout
        each = (form.head(name) + arguments + form.tail for name, arguments in calls)
        return form.begin + form.between.join(each) + form.end


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
