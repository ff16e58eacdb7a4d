"""Splits a model's output into reasoning, content and tool calls. Imports no torch."""

from core.parsers.calls import CallReader
from core.parsers.events import CallArguments, CallStart, Content, Event, Reasoning
from core.parsers.grammar import tool_grammar
from core.parsers.lark import json_rule, spell, text_until
from core.parsers.output import OutputParser
from core.parsers.parameters import ParameterTags
from core.parsers.reader import MismatchError, Reading
from core.parsers.schemas import ValueSchema
from core.parsers.selection import choose_syntaxes
from core.parsers.syntax import JSON_CALLS, Layout, ReasoningSyntax, ToolSyntax

__all__ = [
    "JSON_CALLS",
    "CallArguments",
    "CallReader",
    "CallStart",
    "Content",
    "Event",
    "Layout",
    "MismatchError",
    "OutputParser",
    "ParameterTags",
    "Reading",
    "Reasoning",
    "ReasoningSyntax",
    "ToolSyntax",
    "ValueSchema",
    "choose_syntaxes",
    "json_rule",
    "spell",
    "text_until",
    "tool_grammar",
]
