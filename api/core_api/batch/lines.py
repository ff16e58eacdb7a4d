"""Reads a batch's input file."""

import codecs
import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any

import webencodings

from core.errors import StartupError
from core_api.body import check_body
from core_api.errors import ApiError, Json
from core_api.protocols import MODEL_ROUTES
from core_api.settings import BatchSettings

# Undecodable input is carried through as the byte 0xFF, so that it fails its own line only.
_MARK_INVALID = "core-mark-invalid"
codecs.register_error(_MARK_INVALID, lambda error: ("\udcff", error.end))


@dataclass
class BatchLine:
    """One line of the input file: a request, or else the reason why it is not one."""

    number: int
    id: str
    """A digest of the model and the request. A resumed run uses it to find the line's result."""
    custom_id: Any = None
    url: str = ""
    body: Json | None = None
    error: str | None = None


def read_lines(settings: BatchSettings) -> list[BatchLine]:
    path = settings.input_file
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    content, _ = webencodings.decode(data, "utf-8", errors=_MARK_INVALID)
    lines, seen = [], dict[str, int]()
    for number, raw in enumerate(io.StringIO(content, newline=None), 1):
        # Files that were joined with cat keep their byte-order marks.
        if text := raw.removeprefix("\ufeff").encode(errors="surrogateescape").strip():
            line = _parse_line(number, text, settings)
            first = seen.setdefault(repr(line.custom_id), number) if not line.error else number
            if first != number:
                line.id = _request_id(settings, number)
                line.error = f"Line {first} has the same custom_id. Give each request its own."
            lines.append(line)
    if not lines:
        raise StartupError(f"{path} holds no requests.")
    return lines


def _request_id(settings: BatchSettings, *content: Any) -> str:
    text = json.dumps([settings.model, *content], sort_keys=True)
    return f"batch_req_{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _parse_line(number: int, text: bytes, settings: BatchSettings) -> BatchLine:
    line = BatchLine(number, _request_id(settings, number))
    try:
        check_body(text, settings)
        request = json.loads(text)
    except ApiError as error:
        line.error = str(error).replace("The body", "It")
    except ValueError as error:
        where = f", at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        invalid = f"It is not valid JSON: {getattr(error, 'msg', error)}{where}."
        line.error = f"{invalid} Each request is one JSON object, on one line."
    else:
        line.custom_id = request.get("custom_id") if isinstance(request, dict) else None
        if not (problem := _format_error(request)):
            line.url, line.body = request["url"], request["body"]
            line.id = _request_id(settings, line.custom_id, line.url, line.body)
        line.error = problem
    return line


def _format_error(request: Any) -> str | None:
    if not isinstance(request, dict):
        return 'It should be a JSON object, with "custom_id", "url" and "body".'
    if not isinstance(request.get("custom_id"), str | int) or request["custom_id"] == "":
        return 'It needs a "custom_id", which is text.'
    if str(request.get("method") or "POST").upper() != "POST":
        return 'Its "method" should be "POST".'
    if not isinstance(url := request.get("url"), str) or url not in MODEL_ROUTES:
        return f'Its "url" should be one of {", ".join(MODEL_ROUTES)}.'
    if not isinstance(request.get("body"), dict):
        return 'Its "body" should be a JSON object.'
    return None
