"""The types of settings, each with the validator that reads it from a flag or a variable."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from core.settings.text import expand


def _count(value: Any) -> Any:
    """Read vLLM's suffixes: 8k is 8,000 and 8K is 8,192."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", value)):
        base = 1024 if match[2].isupper() else 1000
        return round(float(match[1]) * base ** ("kmg".index(match[2].lower()) + 1))
    return value


def _json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""A validator for a list field, which lets a single item be given in place of the list."""

Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
FromJson = BeforeValidator(_json)

Count = Annotated[int, BeforeValidator(_count), Field(gt=0)]
"""A positive integer, which may be written with a suffix: 8k is 8,000 and 8K is 8,192."""
ExpandedPath = Annotated[Path, AfterValidator(expand)]
"""A path that may begin with `~`."""
JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_json)]
"""A dict, which may be given as JSON text."""
NameOrPath = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)]
GpuName = Annotated[str | None, BeforeValidator(lambda name: name and str(name).lower())]
