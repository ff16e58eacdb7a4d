"""Adapts tool definitions, tool calls and tool results to what a chat template can render."""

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
    """Whether the template shows the model its tools."""
    return bool(re.search(r"\btools\b", template))


class ToolFormatter:
    """Rewrites the tool-related parts of a conversation for one template.

    Many templates have no support for tools, and would silently drop them. For those, definitions,
    calls and results are written into the messages as plain text.
    """

    def __init__(
        self, template: str, syntax: ToolSyntax | None, added_tokens: Mapping[str, int]
    ) -> None:
        self._syntax = syntax or JSON_CALLS
        self._layout = self._syntax.layout(added_tokens)
        self._lists_tools, self._renders_calls = lists_tools(template), "tool_calls" in template
        self._wants_null_content = bool(re.search(r"content['\"]?\]? is none", template))

    def adapt(
        self, messages: list[Message], tools: Sequence[Tool] | None
    ) -> tuple[list[Message], list[Tool] | None]:
        """Return the messages and the tools to pass to the template."""
        messages = [self._adapt_message(message) for message in messages]
        if not tools or self._lists_tools:
            return messages, list(tools) if tools else None
        listing = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
        example = self._calls_as_text([("NAME", '{"PARAMETER": "VALUE"}')])
        instructions = (
            f"You can call these tools:\n{listing}\n\nTo call one, answer with:\n{example}"
        )
        if messages[0]["role"] in ("system", "developer"):
            first, *rest = messages
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest], None
        return [{"role": "system", "content": instructions}, *messages], None

    def _adapt_message(self, message: Message) -> Message:
        if message["role"] == "tool" and not self._renders_calls:
            return {"role": "user", "content": f"The tool returned:\n{message['content']}"}
        if not (calls := message.pop("tool_calls", None)):
            return message
        try:
            named = [(c["function"]["name"], c["function"].get("arguments") or {}) for c in calls]
        except (TypeError, KeyError, AttributeError):
            problem = 'Each of tool_calls needs a "function" with a "name" and "arguments".'
            raise InvalidRequestError(problem, "messages") from None
        texts = [(name, a if isinstance(a, str) else _dumps(a)) for name, a in named]
        if not self._renders_calls:
            return message | {
                "content": f"{message['content']}\n{self._calls_as_text(texts)}".lstrip()
            }
        converted = [
            {
                "type": "function",
                **call,
                "function": {"name": name, "arguments": self._template_arguments(text)},
            }
            for call, (name, text) in zip(calls, texts, strict=True)
        ]
        content = message["content"] or (None if self._wants_null_content else "")
        return message | {"content": content, "tool_calls": converted}

    def _template_arguments(self, arguments: str) -> Any:
        """Return a call's arguments as the template wants them: as a dict, or as JSON text."""
        if not self._syntax.arguments_as_text:
            with suppress(ValueError, RecursionError):  # the call was cut short
                return json.loads(arguments)
        return arguments

    def _calls_as_text(self, calls: list[tuple[str, str]]) -> str:
        layout = self._layout
        each = (layout.head(name) + arguments + layout.tail for name, arguments in calls)
        return layout.begin + layout.between.join(each) + layout.end


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
