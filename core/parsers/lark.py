"""Builds expressions in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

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
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})
