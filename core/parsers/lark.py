"""Expressions in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

# Room for one space and no more: given free whitespace, a small model writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def spell(text: str, added_tokens: Mapping[str, int]) -> str:
    """Matches exactly this text. A literal never matches an added token, so those go by id."""
    present = sorted((t for t in added_tokens if t and t in text), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    spelled = [f"<[{added_tokens[p]}]>" if p in present else json.dumps(p) for p in pieces if p]
    return " ".join(spelled) or '""'


def json_rule(schema: Mapping[str, Any]) -> str:
    """Matches JSON that is valid under the schema."""
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})
