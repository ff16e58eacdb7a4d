"""The grammar that forces a model to call tools."""

from collections.abc import Mapping
from typing import Any

from core.errors import InvalidRequestError
from core.parsers.lark import spell
from core.parsers.syntax import ToolSyntax


def tool_grammar(
    syntax: ToolSyntax,
    schemas: Mapping[str, Mapping[str, Any]],
    parallel: bool,
    added_tokens: Mapping[str, int],
) -> str:
    """Return a Lark grammar for one call to any of the tools, or if `parallel` for one or more."""
    if not schemas:
        raise InvalidRequestError("tool_choice demands a call, but tools is empty.", "tools")
    layout = syntax.layout(added_tokens)
    begin, between, end, tail = (
        spell(text, added_tokens)
        for text in (layout.begin, layout.between, layout.end, layout.tail)
    )
    more = f"({between} call)* " if parallel else ""
    rules = [
        f"start: {begin} call {more}{end}",
        f"call: ({' | '.join(f'tool_{index}' for index in range(len(schemas)))}) {tail}",
    ]
    for index, (name, schema) in enumerate(schemas.items()):
        # Spell a name as text even if it looks like a special token, which would be dropped.
        tokens = {t: id_ for t, id_ in added_tokens.items() if t not in name or t in syntax.markers}
        rules.append(f"tool_{index}: {spell(layout.head(name), tokens)} arguments_{index}")
        rules.append(f"arguments_{index}: {layout.arguments(_object_schema(name, schema))}")
    return "\n".join([*rules, layout.rules]).rstrip() + "\n"


def _object_schema(name: str, schema: Mapping[str, Any]) -> Mapping[str, Any]:
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise InvalidRequestError(
            f"The parameters of the tool {name!r} have the type {kind!r}, but arguments are an "
            'object. Use {"type": "object", "properties": {...}}.',
            "tools",
        )
    return {**schema, "type": "object"}
