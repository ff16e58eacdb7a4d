"""The two sources of a prompt's text: a Jinja template, or a model plugin's prompt format."""

from collections.abc import Callable
from typing import Any

from core.errors import StartupError
from core.settings.text import expand, read_text

Renderer = Callable[..., str]
"""`render(messages, tools, *, add_generation_prompt, **variables)`. It may raise anything."""


def jinja_renderer(tokenizer: Any, override: str | None) -> Renderer:
    """Render with transformers, in Jinja's sandbox. `tokenizer` is a transformers tokenizer."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(messages: list[Any], tools: list[Any] | None, **variables: Any) -> str:
        # apply_chat_template would remove a content of None, which some templates test for.
        template = tokenizer.get_chat_template(override, tools)
        return render_jinja_template([messages], tools, chat_template=template, **variables)[0][0]

    return render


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
