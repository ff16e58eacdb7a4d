"""Lets a parser read streamed text as if all of it had already arrived."""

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
    """A cursor over text that arrives in chunks.

    Its reading methods are generators, which suspend their caller until enough text has arrived. No
    result depends on where a chunk ended, so the same holds for any parser built from them.
    """

    def __init__(self) -> None:
        self.position = 0
        self._text = ""
        self._offset = 0
        self._ended = False
        self._unclaimed: list[str] = []

    def feed(self, text: str, last: bool = False) -> None:
        self._text = self._text[self._offset :] + text
        self._offset = 0
        self._ended = last

    def claim(self) -> str:
        """Return the text read since the last claim. The caller is now responsible for it."""
        read, self._unclaimed = self._unclaimed, []
        return "".join(read)

    def ahead(self, count: int) -> Reading[str]:
        """Return the next `count` characters without reading them, or fewer at the end."""
        while len(self._text) - self._offset < count and not self._ended:
            yield
        return self._text[self._offset : self._offset + count]

    def peek(self, *options: str) -> Reading[str]:
        """Return the first option that comes next, without reading it, or an empty string."""
        for option in options:
            while (seen := self._text[self._offset : self._offset + len(option)]) != option:
                if self._ended or not option.startswith(seen):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        """Like `peek`, but also read the option."""
        return self._advance(len((yield from self.peek(*options))))

    def expect(self, *options: str) -> Reading[str]:
        """Read any whitespace and then one of the options, or raise `MismatchError`."""
        yield from self.spaces()
        if found := (yield from self.take(*options)):
            return found
        raise MismatchError

    def spaces(self) -> Reading[str]:
        return self.span(_SPACES)

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters, given as a pattern of the form `[...]*`."""
        pieces: list[str] = []
        yield from self.stream_span(pieces.append, characters)
        return "".join(pieces)

    def stream_span(self, sink: Sink, characters: re.Pattern[str]) -> Reading[None]:
        """Like `span`, but pass the text to `sink` as it arrives."""
        while True:
            match = characters.match(self._text, self._offset)
            if match and match[0]:
                sink(self._advance(len(match[0])))
            if self._offset < len(self._text) or self._ended:
                return
            yield

    def until(self, *markers: str) -> Reading[str]:
        """Read up to the first of the markers, or to the end."""
        pieces: list[str] = []
        yield from self.stream_until(pieces.append, *markers)
        return "".join(pieces)

    def stream_until(self, sink: Sink, *markers: str) -> Reading[None]:
        """Like `until`, but pass text to `sink` as soon as it cannot be the start of a marker."""
        initials = re.escape("".join(marker[0] for marker in markers))
        no_marker_start = re.compile(f"[^{initials}]*" if markers else "(?s).*")
        while True:
            yield from self.stream_span(sink, no_marker_start)
            if self._offset == len(self._text) or (yield from self.peek(*markers)):
                return
            sink(self._advance(1))

    def _advance(self, count: int) -> str:
        text = self._text[self._offset : self._offset + count]
        self._offset += count
        self.position += count
        self._unclaimed.append(text)
        return text
