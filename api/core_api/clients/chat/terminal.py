"""Terminal input and output for `core chat`."""

import io
import os
import re
import sys
from contextlib import suppress
from typing import TextIO

from core.errors import printable

FENCE = '"""'

# Control characters other than tab and newline, bidi overrides, and lone surrogates. `printable`
# alone would also escape joiners and wide spaces, which emoji and many scripts need.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


def escape_controls(text: str) -> str:
    """Make a model's text safe to print: it must not be able to send terminal commands."""
    return _UNSAFE.sub(lambda found: printable(found[0]), text)


class Terminal:
    """Reads messages and shows answers. Only answers go to standard output."""

    def __init__(self) -> None:
        self.interactive = sys.stdin.isatty()
        self._dims = sys.stderr.isatty() and not os.getenv("NO_COLOR")
        self._dims &= os.getenv("TERM") != "dumb"
        self._open_line: TextIO | None = None
        self._thinking = False
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if self.interactive:
            with suppress(ImportError):
                import readline  # gives input() its editing and history

                readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message

    def read(self) -> tuple[str, bool]:
        """Return the next line or fenced block, and whether it was fenced. Raises EOFError."""
        text = self._line("> ")
        if not text.startswith(FENCE):
            return text, False
        text = text.removeprefix(FENCE)
        with suppress(EOFError):
            while not text.rstrip().endswith(FENCE):
                text += "\n" + self._line(". ")
        return text.rstrip().removesuffix(FENCE).strip("\n"), True

    def show_answer(self, text: str) -> None:
        if self._thinking:
            self.end_line()
            self._thinking = False
        self._write(escape_controls(text), sys.stdout)

    def show_reasoning(self, text: str) -> None:
        if text:
            self._thinking = True
            self._write(escape_controls(text), sys.stderr, dim=True)

    def note(self, text: str) -> None:
        self.end_line()
        self._write(escape_controls(text) + "\n", sys.stderr)

    def end_line(self) -> None:
        if self._open_line:
            self._write("\n", self._open_line)

    def _line(self, prompt: str) -> str:
        if self.interactive and sys.stdout.isatty():
            return input(prompt)
        if self.interactive:
            print(prompt, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            raise EOFError
        return line.removeprefix("\ufeff").rstrip("\r\n")

    def _write(self, text: str, stream: TextIO, dim: bool = False) -> None:
        self._open_line = None if text.endswith("\n") else stream
        stream.write(f"\x1b[2m{text}\x1b[0m" if dim and self._dims else text)
        stream.flush()
