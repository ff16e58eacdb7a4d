"""Rewrites a command line's words into the forms that argparse can read."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from core.errors import StartupError
from core.plugins.foreign import merged

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)([.=].*)?", re.DOTALL)


def hyphenate(word: str) -> str:
    """`--max_model_len` is `--max-model-len`. Keys after a dot, and values, stay as they are."""
    match = _FLAG.fullmatch(word)
    return match[1].replace("_", "-") + (match[2] or "") if match and word[1] == "-" else word


def flag_of(word: str) -> str | None:
    """The flag that a word begins with, if it is one."""
    return match[1] if (match := _FLAG.fullmatch(word)) else None


def lengthen(word: str, long_forms: Mapping[str, str]) -> str:
    """Write out a short flag. One of a single letter may run into its number, as in `-O3`."""
    if word[:2] in long_forms and word[2:].isdigit():
        return f"{long_forms[word[:2]]}={word[2:]}"
    short = flag_of(word) or ""
    return long_forms[short] + word.removeprefix(short) if short in long_forms else word


def take_dotted(words: Sequence[str]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """Take out flags such as `--hf-overrides.rope_scaling.factor 2`, and build their objects."""
    rest, remaining = [], iter(words)
    objects: dict[str, dict[str, Any]] = {}
    for word in remaining:
        if not (name := flag_of(word)) or not word.startswith(f"{name}."):
            rest.append(word)
            continue
        path, equals, text = word.removeprefix(f"{name}.").partition("=")
        value: Any = text if equals else next(remaining, "--")
        if not equals and value.startswith("--"):
            raise StartupError(f"{word} needs a value.")
        with suppress(ValueError):
            value = json.loads({"True": "true", "False": "false"}.get(value, value))
        for key in reversed(path.split(".")):
            value = {key: value}
        objects[name] = merged(objects.get(name), value)
    return rest, objects
