"""The input of OpenAI's custom tools, which is plain text where the model writes arguments."""

import json
import re

_OPENING = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*"')
_MAX_OPENING_CHARS = 300
# Whole characters only: a surrogate pair may be cut between its two escapes.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+'
)


class CustomInput:
    """Turns streamed arguments of the form `{"input": "TEXT"}` into the stream of their text."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = self._closed = False

    def push(self, arguments: str) -> str:
        if self._closed:
            return ""
        self._unread += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._unread, 0, _MAX_OPENING_CHARS)):
                return ""
            self._opened, self._unread = True, self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole  # it matches the empty string too
        self._unread = self._unread[whole.end() :]
        self._closed = self._unread.startswith('"')
        return json.loads(f'"{whole[0]}"').encode(errors="replace").decode()

    def finish(self) -> str:
        """If the arguments had another form, return them as they are, for the client to judge."""
        return "" if self._opened else self._unread
