"""Text that arrives in chunks, read as if it were all there.

A method that needs more text suspends its caller until there is some. No result depends on where
a chunk ended, so neither does a parser that is built from them.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A step of a parser. `yield from` runs it and gives its result."""

Sink = Callable[[str], object]

_SPACES = re.compile(r"[ \t\r\n]*")


class MismatchError(Exception):
    """The text is not what the syntax expects here."""


class Reader:
    def __init__(self) -> None:
        self.position = 0
        self._text = ""
        self._at = 0
        self._ended = False
        self._read: list[str] = []

    def feed(self, text: str, last: bool = False) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = last

    def claim(self) -> str:
        """All that has been read since the last claim, which is now the caller's to account for."""
        read, self._read = self._read, []
        return "".join(read)

    def ahead(self, count: int) -> Reading[str]:
        """The next characters, left unread. Fewer only at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def peek(self, *options: str) -> Reading[str]:
        """The first of the options that comes next, left unread, or the empty string."""
        for option in options:
            while (seen := self._text[self._at : self._at + len(option)]) != option:
                if self._ended or not option.startswith(seen):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        """Reads the first of the options that comes next, if any does."""
        return self._advance(len((yield from self.peek(*options))))

    def expect(self, *options: str) -> Reading[str]:
        """Reads any whitespace and then one of the options, which must come."""
        yield from self.spaces()
        if found := (yield from self.take(*options)):
            return found
        raise MismatchError

    def spaces(self) -> Reading[str]:
        return self.span(_SPACES)

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads a run of characters, given as a pattern of the form `[...]*`."""
        pieces: list[str] = []
        yield from self.stream_span(pieces.append, characters)
        return "".join(pieces)

    def stream_span(self, sink: Sink, characters: re.Pattern[str]) -> Reading[None]:
        """As `span`, but hands each piece over as it arrives."""
        while True:
            match = characters.match(self._text, self._at)
            if match and match[0]:
                sink(self._advance(len(match[0])))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def until(self, *markers: str) -> Reading[str]:
        """Reads up to the first of the markers, or to the end."""
        pieces: list[str] = []
        yield from self.stream_until(pieces.append, *markers)
        return "".join(pieces)

    def stream_until(self, sink: Sink, *markers: str) -> Reading[None]:
        """As `until`, but hands each piece over as soon as it cannot begin a marker."""
        initials = re.escape("".join(marker[0] for marker in markers))
        harmless = re.compile(f"[^{initials}]*" if markers else "(?s).*")
        while True:
            yield from self.stream_span(sink, harmless)
            if self._at == len(self._text) or (yield from self.peek(*markers)):
                return
            sink(self._advance(1))

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        self.position += count
        self._read.append(text)
        return text
