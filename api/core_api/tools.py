"""A request's tools, and the grammar that enforces its `tool_choice` and strict schemas."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Self

from core import StructuredOutputsParams
from core.errors import InvalidRequestError, printable
from core.parsers import JSON_CALLS, ToolSyntax, json_rule, tool_grammar
from core_api.errors import Json

log = logging.getLogger("core.api")

_MAX_REPORTED_TYPES = 100
_reported_types: set[str] = set()
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    """As the model knows it, which includes any namespace."""
    description: str | None
    parameters: Json | None
    strict: bool
    kind: Literal["function", "custom", "search"] = "function"
    """To the model, all are functions. The client gets a different kind of call for each."""
    namespace: str = ""
    deferred: bool = False
    """Whether it is left out of the prompt's list, and defined by a tool's result if at all."""

    @classmethod
    def custom(cls, name: str, description: str | None, syntax: str, grammar: str) -> Self:
        """Make OpenAI's custom tool, which takes free text, a function of one string."""
        if grammar:
            description = f"{description or ''}\n\n`input` must match this {syntax}:\n{grammar}"
        return cls(name, description and description.strip(), _TEXT_INPUT, False, "custom")

    @property
    def client_name(self) -> str:
        return self.name.removeprefix(qualified_name(self.namespace, ""))

    def definition(self) -> str:
        """Return the text that makes a deferred tool known to the model."""
        function = json.dumps(self.for_template()["function"], ensure_ascii=False)
        return f"You can now call this tool: {function}"

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": self.schema}}

    @property
    def schema(self) -> Json:
        return self.parameters or _NO_PARAMETERS


def qualified_name(namespace: str, name: str) -> str:
    """Chat templates have no namespaces, so a tool's becomes the start of its name."""
    if namespace in ("", "functions"):
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def pass_over_hosted_tools(types: Mapping[int, str], has_others: bool) -> None:
    """Leave out the tools that the provider would define or run, given their types by index.

    Agents send them by default, beside their own. If they are all there is, the request is refused.
    """
    for index, kind in types.items():
        kind = printable(kind[:100])
        if not has_others:
            message = f"tools.{index} has the type {kind}, which is not supported. Use functions."
            raise InvalidRequestError(message, "tools")
        if kind not in _reported_types and len(_reported_types) < _MAX_REPORTED_TYPES:
            _reported_types.add(kind)
            log.warning(
                "Tools of the type %s are not supported, so the model is not offered them.", kind
            )


@dataclass(frozen=True)
class ToolConfig:
    """A request's tools and tool choice, converted from any of the three protocols."""

    tools: list[Tool] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] = "auto"
    named: str | None = None
    """With "required", the one tool that must be called."""
    parallel: bool = True
    allowed: frozenset[str] | None = None
    """If only some of the tools may be called, their names. The model still sees them all."""

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise InvalidRequestError("Two tools have the same name. Rename one.", "tools")
        for name in (self._callable or names) - names:
            message = f"tool_choice names {name[:200]!r}, which is not among the tools."
            raise InvalidRequestError(message, "tool_choice")
        if self.choice == "required" and not (names and self._callable != frozenset()):
            raise InvalidRequestError("tool_choice demands a call, but tools is empty.", "tools")

    @property
    def active(self) -> bool:
        return bool(self.tools) and self.choice != "none" and self._callable != frozenset()

    @property
    def listed(self) -> list[Tool]:
        """The tools to list in the prompt."""
        listed = [tool for tool in self.tools if not tool.deferred or tool.name == self.named]
        return (listed or self.tools) if self.active else []

    @property
    def _callable(self) -> frozenset[str] | None:
        return self.allowed if self.named is None else frozenset([self.named])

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
        check_size: Callable[[int], None],
    ) -> StructuredOutputsParams | None:
        """Return the constraint on the whole output, or None if it needs none.

        `answer` is the request's own constraint, which applies if the model calls no tool.
        `check_size` is given the size of the schemas, before a grammar is built from them.
        """
        forced = self.choice == "required"
        if not (forced or answer or self.allowed or any(tool.strict for tool in self.tools)):
            return None
        schemas = {
            tool.name: tool.schema if forced or tool.strict else _ANY_OBJECT
            for tool in self.tools
            if self._callable is None or tool.name in self._callable
        }
        check_size(len(json.dumps(schemas, ensure_ascii=False)))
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
