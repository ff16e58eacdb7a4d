"""The input file."""

import codecs
import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any

from core.errors import StartupError
from core_api.body import screen
from core_api.errors import ApiError, Json
from core_api.protocols import GENERATING
from core_api.settings import BatchSettings


@dataclass
class Line:
    number: int
    id: str
    """A digest of the model and the request, by which a resumed run knows its result."""
    custom_id: Any = None
    url: str = ""
    body: Json | None = None
    fault: str | None = None


def read_lines(settings: BatchSettings) -> list[Line]:
    path = settings.input_file
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    lines, seen = [], dict[str, int]()
    # As Latin-1, which keeps every byte: one that is not UTF-8 spoils its own line only.
    for number, raw in enumerate(io.StringIO(data.decode("latin-1"), newline=None), 1):
        if text := raw.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip():
            line = _line(number, text, settings)
            first = seen.setdefault(repr(line.custom_id), number) if not line.fault else number
            if first != number:
                line.id = _id(settings, number)
                line.fault = f"Line {first} has the same custom_id. Give each request its own."
            lines.append(line)
    if not lines:
        raise StartupError(f"{path} holds no requests.")
    return lines


def _id(settings: BatchSettings, *content: Any) -> str:
    text = json.dumps([settings.model, *content], sort_keys=True)
    return f"batch_req_{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _line(number: int, text: bytes, settings: BatchSettings) -> Line:
    line = Line(number, _id(settings, number))
    try:
        screen(text, settings)
        request = json.loads(text)
    except ApiError as error:
        line.fault = str(error).replace("The body", "It")
    except ValueError as error:
        where = f", at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        problem = f"It is not valid JSON: {getattr(error, 'msg', error)}{where}."
        line.fault = f"{problem} Each request is one JSON object, on one line."
    else:
        line.custom_id = request.get("custom_id") if isinstance(request, dict) else None
        if not (fault := _fault(request)):
            line.url, line.body = request["url"], request["body"]
            line.id = _id(settings, line.custom_id, line.url, line.body)
        line.fault = fault
    return line


def _fault(request: Any) -> str | None:
    if not isinstance(request, dict):
        return 'It should be a JSON object, with "custom_id", "url" and "body".'
    if not isinstance(request.get("custom_id"), str | int) or request["custom_id"] == "":
        return 'It needs a "custom_id", which is text.'
    if str(request.get("method") or "POST").upper() != "POST":
        return 'Its "method" should be "POST".'
    if not isinstance(url := request.get("url"), str) or url not in GENERATING:
        return f'Its "url" should be one of {", ".join(GENERATING)}.'
    if not isinstance(request.get("body"), dict):
        return 'Its "body" should be a JSON object.'
    return None
