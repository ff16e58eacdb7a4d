"""Selects a model's reasoning and tool-call parsers, by flag or from its chat template."""

import copy
import logging
import re
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, TypeVar

from core.errors import StartupError, suggest, summarize
from core.parsers.syntax import ReasoningSyntax, ToolSyntax
from core.plugins import OutputParserEntry, Registry

logger = logging.getLogger("core.parsers")

S = TypeVar("S")

_ENCODES_ARGUMENTS = re.compile(r"""arguments['"\]]*\s*\|\s*tojson""")


def choose_syntaxes(
    registry: Registry, reasoning: str, tool_call: str, template: str, config: Mapping[str, Any]
) -> tuple[ReasoningSyntax | None, ToolSyntax | None]:
    """Return the two syntaxes. Each name is "auto", "none" or that of a parser."""
    reasoning_entry = _choose(registry, "reasoning", reasoning, template, config)
    tool_entry = _choose(registry, "tool_call", tool_call, template, config)
    reasoning_syntax = _load(reasoning_entry, ReasoningSyntax)
    tool_syntax = _load(tool_entry, ToolSyntax)  # type: ignore[type-abstract]
    if tool_syntax and tool_syntax.arguments_as_text and _ENCODES_ARGUMENTS.search(template):
        # This template, like vLLM's, encodes the arguments itself, and would quote a string twice.
        tool_syntax = copy.copy(tool_syntax)
        tool_syntax.arguments_as_text = False
    logger.info(
        "Reasoning parser: %s. Tool-call parser: %s.",
        *(entry.syntax if entry else "none" for entry in (reasoning_entry, tool_entry)),
    )
    return reasoning_syntax, tool_syntax


def _choose(
    registry: Registry, kind: str, name: str, template: str, config: Mapping[str, Any]
) -> OutputParserEntry | None:
    entries = {entry.syntax: entry for entry in registry.output_parsers if entry.kind == kind}
    flag = f"--{kind.replace('_', '-')}-parser"
    if name == "auto":
        for entry in sorted(entries.values(), key=lambda entry: -entry.priority):
            try:
                if entry.recognizes and entry.recognizes(template, config):
                    return entry
            except Exception as error:
                raise StartupError(
                    f"The parser {entry.name} failed to examine the model: {summarize(error)}. "
                    f"Name a parser with {flag}, or pass {flag} none."
                ) from None
    if name in ("auto", "none"):
        return None
    if name not in entries:
        known = ["auto", "none", *sorted(entries)]
        advice = suggest(name, known)
        if not advice and (wheel := registry.wheel_for("output_parser", name)):
            advice = f" Install the {wheel} wheel."
        raise StartupError(
            f"No installed plugin provides {flag} {name!r}; there are {', '.join(known)}."
            f"{advice}{registry.faults()}"
        )
    return entries[name]


def _load(entry: OutputParserEntry | None, kind: type[S]) -> S | None:
    if entry is None:
        return None
    try:
        syntax = resolve_name(entry.load)
    except Exception as error:
        raise StartupError(
            f"The parser {entry.name} does not load from {entry.load}: {summarize(error)}. "
            "Reinstall its plugin, or choose another."
        ) from None
    if not isinstance(syntax, kind):
        raise StartupError(
            f"The parser {entry.name} names {entry.load}, which must be an instance of "
            f"core.parsers.{kind.__name__}."
        )
    return syntax
