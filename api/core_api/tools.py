"""A request's tools, and the grammar that enforces its `tool_choice` and strict schemas."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from core import StructuredOutputsParams
from core.errors import InvalidRequestError
from core.parsers import JSON_CALLS, ToolSyntax, json_rule, tool_grammar
from core_api.errors import Json

_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None
    parameters: Json | None
    strict: bool

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": self.schema}}

    @property
    def schema(self) -> Json:
        return self.parameters or _NO_PARAMETERS


@dataclass(frozen=True)
class ToolConfig:
    """A request's tools and tool choice, converted from any of the three protocols."""

    tools: list[Tool] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] = "auto"
    named: str | None = None
    """With "required", the one tool that must be called."""
    parallel: bool = True

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise InvalidRequestError("Two tools have the same name. Rename one.", "tools")
        if self.named is not None and self.named not in names:
            message = f"tool_choice names {self.named[:200]!r}, which is not among the tools."
            raise InvalidRequestError(message, "tool_choice")
        if self.choice == "required" and not names:
            raise InvalidRequestError("tool_choice demands a call, but tools is empty.", "tools")

    @property
    def active(self) -> bool:
        return bool(self.tools) and self.choice != "none"

    def syntax(self, model_syntax: ToolSyntax | None, auto_allowed: bool) -> ToolSyntax | None:
        """Return the syntax that calls will be written in, or None if there can be no calls."""
        if not self.active:
            return None
        if self.choice == "auto" and not (model_syntax and auto_allowed):
            fix = "with --tool-call-parser" if auto_allowed else "with --enable-auto-tool-choice"
            raise InvalidRequestError(
                'This server cannot read the calls that this model makes under tool_choice "auto". '
                f'Use "required", or start it {fix}.',
                "tool_choice",
            )
        return model_syntax or JSON_CALLS

    def constrain(
        self,
        syntax: ToolSyntax,
        answer: StructuredOutputsParams | None,
        added_tokens: Mapping[str, int],
    ) -> StructuredOutputsParams | None:
        """Return the constraint on the whole output, or None if it needs none.

        `answer` is the request's own constraint, which applies if the model calls no tool.
        """
        forced = self.choice == "required"
        if not (forced or answer or any(tool.strict for tool in self.tools)):
            return None
        schemas = {
            tool.name: tool.schema if forced or tool.strict else _ANY_OBJECT
            for tool in self.tools
            if self.named in (None, tool.name)
        }
        calls = tool_grammar(syntax, schemas, self.parallel and self.named is None, added_tokens)
        if forced:
            return StructuredOutputsParams(grammar=calls)
        otherwise = (
            f"answer\nanswer: {_json_answer_rule(answer)}" if answer else _free_text_rule(syntax)
        )
        return StructuredOutputsParams(
            grammar=f"start: calls | {otherwise}\ncalls:{calls.removeprefix('start:')}"
        )


def _json_answer_rule(answer: StructuredOutputsParams) -> str:
    schema = _ANY_OBJECT if answer.json_object else answer.json
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):
            schema = json.loads(schema)
    if not isinstance(schema, dict):
        problem = "the answer can only be held to JSON, by a valid schema"
    elif answer.disable_any_whitespace or answer.whitespace_pattern is not None:
        problem = "the whitespace in JSON cannot be chosen"
    else:
        return json_rule(schema)
    message = f'With tools, {problem}. Or set tool_choice to "none".'
    raise InvalidRequestError(message, "structured_outputs")


def _free_text_rule(syntax: ToolSyntax) -> str:
    """Return Lark rules for text that opens no call, optionally followed by calls."""
    anywhere = "".join(f" & ~(ANY {json.dumps(each)} ANY)" for each in syntax.openers)
    leading = "".join(f" & ~(/\\s*/ {json.dumps(each)} ANY)" for each in syntax.leading_openers)
    then = " calls?" if syntax.openers else ""
    return f"PROSE{then}\nPROSE: /(?s:.+)/{anywhere}{leading}\nANY: /(?s:.*)/"
