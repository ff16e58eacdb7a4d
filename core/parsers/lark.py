"""Builds expressions in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from core.parsers.enforceable import enforceable

# Allow at most one space: given unlimited whitespace, a small model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def spell(text: str, added_tokens: Mapping[str, int]) -> str:
    """Return an expression for exactly this text.

    No literal matches an added token, so those are written as ids.
    """
    present = sorted((t for t in added_tokens if t and t in text), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    spelled = [f"<[{added_tokens[p]}]>" if p in present else json.dumps(p) for p in pieces if p]
    return " ".join(spelled) or '""'


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return an expression for JSON that is valid under the schema."""
    return "%json " + json.dumps({**enforceable(schema), "x-guidance": _SPACING})


def text_until(name: str, end: str, added_tokens: Mapping[str, int]) -> str:
    """Return Lark that defines the rule `name`: any text, up to and including the first `end`."""
    places = [end.find(token) for token in added_tokens if token.strip() and token in end]
    if not places:
        return f"{name}[lazy]: /(?s:.*)/ {json.dumps(end)}"
    # No lexeme matches an added token, so that token ends it. The lexer cannot backtrack, and so
    # the lexeme includes what comes before the token.
    before, rest, lexeme = end[: min(places)], end[min(places) :], name.upper()
    text = f"(/(?s:.*)/ {json.dumps(before)})" if before else "/(?s:.+)/"
    return (
        f"{name}: {lexeme}{'' if before else '?'} {spell(rest, added_tokens)}\n"
        f"{lexeme}: {text} & ~(/(?s:.*)/ {json.dumps(end)} /(?s:.*)/)"
    )
