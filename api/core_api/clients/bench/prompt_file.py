"""Reads `--dataset-path`, which has one prompt a line, as plain text or as JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.errors import StartupError
from core.settings import read_text

Messages = list[dict[str, Any]]

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["\'“]')
_NEXT_VALUE = re.compile(r"\S")


@dataclass(frozen=True)
class PromptEntry:
    """One prompt of the file. `where` is its location, for error messages."""

    prompt: str | Messages
    output_tokens: int | None
    where: str


def read_prompts(path: Path) -> list[PromptEntry]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise StartupError(f"{path} is a table. Save its prompts as plain text or JSONL.")
    # Files that were joined with cat keep their byte-order marks.
    text = re.sub("(?m)^\ufeff+", "", read_text(path))
    if "\0" in text:
        raise StartupError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        entries = [_entry(value, where) for value, where in _values(text, path)]
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        entries = [
            PromptEntry(line, None, f"{path}, line {number}") for number, line in lines if line
        ]
    if not entries:
        raise StartupError(f"{path} has no prompts. Write one on each line.")
    return entries


def _values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Yield each value with its location. Indented JSON and a top-level array also work."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{path}, line {line}: this is not valid JSON: {error}.") from None
        if isinstance(value, list):
            yield from ((item, f"{path}, item {index}") for index, item in enumerate(value, 1))
        else:
            yield value, f"{path}, line {line}"
        line += text.count("\n", found.start(), end)


def _entry(value: Any, where: str) -> PromptEntry:
    record = value if isinstance(value, dict) else {"prompt": value}
    prompt, messages, count = map(record.get, ("prompt", "messages", "output_tokens"))
    if (prompt is None) == (messages is None):
        found = ", ".join(name for name in record if record[name] is not None) or "nothing"
        raise StartupError(f'{where} should have either "prompt" or "messages". It has {found}.')
    if messages is None and not (isinstance(prompt, str) and prompt.strip()):
        raise StartupError(f'{where}: "prompt" should be some text, not {prompt!r:.60}.')
    if prompt is None and not _is_conversation(messages):
        message = '"messages" should be a list of objects, each with a "role" and a text "content".'
        raise StartupError(f"{where}: {message}")
    if count is not None and not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", str(count)):
        message = f'"output_tokens" should be a whole number above 0, not {count!r:.60}.'
        raise StartupError(f"{where}: {message}")
    return PromptEntry(prompt or messages, count and int(float(count)), where)  # type: ignore[arg-type]


def _is_conversation(messages: Any) -> bool:
    if not isinstance(messages, list) or not messages:
        return False
    have_roles = all(isinstance(each, dict) and "role" in each for each in messages)
    return have_roles and isinstance(messages[0].get("content"), str)
