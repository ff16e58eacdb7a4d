"""Turns conversations into prompts. transformers renders the template, in Jinja's sandbox."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from core.errors import InvalidRequestError, StartupError, summarize
from core.frontend.tokenizer import Tokenizer
from core.frontend.tools import Tool, ToolFormatter
from core.parsers import ToolSyntax
from core.settings.text import expand, read_text

Message = Mapping[str, Any]


class ChatTemplate:
    """A model's chat template, or the one that --chat-template gives in its place."""

    def __init__(
        self, tokenizer: Tokenizer, override: str | None, tool_syntax: ToolSyntax | None
    ) -> None:
        self._tokenizer, self._override = tokenizer.pretrained, override
        self.text = str(override or self._tokenizer.chat_template or "")
        self._tool_formatter = ToolFormatter(self.text, tool_syntax, tokenizer.added_tokens)
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"} - {
            "documents",
            "kwargs",
        }

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Tool] | None,
    ) -> str:
        if not self.text:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start with "
                "--chat-template FILE.",
                "messages",
            )
        if not messages:
            raise InvalidRequestError("messages is empty. Send at least one.", "messages")
        for name in self._reserved & variables.keys():
            message = f"chat_template_kwargs may not set {name!r}."
            raise InvalidRequestError(message, "chat_template_kwargs")
        normalized = [_normalize(message, "developer" in self.text) for message in messages]
        normalized, tools = self._tool_formatter.adapt(normalized, tools)
        try:
            return self._tokenizer.apply_chat_template(
                normalized,
                tools=tools,
                chat_template=self._override,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template may raise anything about the messages it is given
            message = f"The chat template refused the messages: {summarize(error)}"
            raise InvalidRequestError(message, "messages") from None


def _normalize(message: Message, knows_developer: bool) -> dict[str, Any]:
    """Return the message as templates expect it, with one string as its content."""
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise InvalidRequestError('Each message needs a "role" and a "content".', "messages")
    content = message.get("content") or ""
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        if not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
            problem = 'Only text is supported: content is a string, or parts of type "text".'
            raise InvalidRequestError(problem, "messages")
        content = "\n".join(part["text"] for part in parts)
    role = "system" if role == "developer" and not knows_developer else role
    return {**message, "role": role, "content": content}


def read_template(value: str) -> str:
    """Return the template that --chat-template gives, as text or as a path, if it compiles."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    template = value if "{{" in value or "{%" in value else read_text(expand(value))
    try:
        render_jinja_template(conversations=[], chat_template=template)  # only compiles it
    except TemplateError as error:
        line = getattr(error, "lineno", "?")
        raise StartupError(f"--chat-template is not valid Jinja, at line {line}: {error}") from None
    return template
