"""An incremental JSON reader. Libraries parse only complete values, and arguments must stream."""

import json
import re

from core.parsers.reader import MismatchError, Reader, Reading, Sink

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[-+.0-9a-zA-Z]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_HEX = re.compile(r"[0-9a-fA-F]*")


def copy_value(reader: Reader, sink: Sink) -> Reading[None]:
    """Read one value into the sink. Even after an error, the sink holds a prefix of valid JSON."""
    closers: list[str] = []  # a stack, since the model could nest beyond the recursion limit

    def spaces() -> Reading[None]:
        sink((yield from reader.spaces()))

    while True:
        if opener := (yield from reader.take(*_CLOSERS)):
            sink(opener)
            closers.append(_CLOSERS[opener])
            yield from spaces()
            complete = bool((yield from reader.peek(closers[-1])))
        else:
            yield from _copy_scalar(reader, sink)
            complete = True
        while complete:
            if not closers:
                return
            yield from spaces()
            sink(found := (yield from reader.expect(",", closers[-1])))
            if complete := found != ",":
                closers.pop()
        yield from spaces()
        if closers[-1] == "}":
            yield from _copy_string(reader, sink)
            yield from spaces()
            sink((yield from reader.expect(":")))
            yield from spaces()


def read_value(reader: Reader) -> Reading[str]:
    """Read the next value, and return it as JSON text."""
    pieces: list[str] = []
    yield from reader.spaces()
    yield from copy_value(reader, pieces.append)
    return "".join(pieces)


def read_string(reader: Reader) -> Reading[str]:
    """Read the next value, which must be a string, and return it decoded."""
    pieces: list[str] = []
    yield from reader.spaces()
    yield from _copy_string(reader, pieces.append)
    return json.loads("".join(pieces))


def as_json(text: str) -> str | None:
    """Return the text as valid JSON, or None unless it is exactly one value."""
    reader = Reader()
    reader.feed(text, last=True)
    pieces: list[str] = []

    def whole() -> Reading[None]:
        pieces.append((yield from read_value(reader)))
        if (yield from reader.until()).strip():
            raise MismatchError

    try:
        next(whole(), None)
    except MismatchError:
        return None
    return pieces[0]


def _copy_scalar(reader: Reader, sink: Sink) -> Reading[None]:
    if (yield from reader.peek('"')):
        yield from _copy_string(reader, sink)
    elif _SCALAR.fullmatch(word := (yield from reader.span(_WORD))):
        sink(word)
    else:
        raise MismatchError


def _copy_string(reader: Reader, sink: Sink) -> Reading[None]:
    """Copy a string, escaping the raw newlines and backslashes that models often leave in code."""
    sink((yield from reader.expect('"')))
    while True:
        yield from reader.stream_span(sink, _PLAIN)
        if not (char := (yield from reader.ahead(1))):
            raise MismatchError
        yield from reader.take(char)
        if char == '"':
            sink(char)
            return
        if char != "\\":
            sink(json.dumps(char)[1:-1])
        elif escaped := (yield from reader.take(*'"\\/bfnrtu')):
            digits = (yield from reader.span(_HEX)) if escaped == "u" else ""
            valid = escaped != "u" or len(digits) >= 4
            sink(("\\" if valid else "\\\\") + escaped + digits)
        else:
            sink("\\\\")
