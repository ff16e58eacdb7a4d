"""The errors users see. Each says what was found, what was needed and what to type."""

import difflib
from collections.abc import Iterable


class CoreError(Exception):
    """An error whose message explains it fully. The command line prints no traceback for it."""


class StartupError(CoreError):
    """The settings, the machine or the checkpoint rule out a start."""


class UnsupportedModelError(StartupError):
    """The model cannot run, whatever the other settings. A refusal with this among its obstacles
    therefore gives no advice about the others."""


class InvalidRequestError(CoreError, ValueError):
    """A request cannot be served. No other request is affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The prompt, with any output that it must leave room for, is longer than the context.

    Agents match the start of its message, and then shorten their history.
    """

    def __init__(self, problem: str, param: str, tokens: int, limit: int) -> None:
        """`tokens` is how many the request needs, or a lower bound if the prompt is huge."""
        super().__init__(f"This model's maximum context length is {limit} tokens. {problem}", param)
        self.tokens, self.limit = tokens, limit


class RequestAbortedError(CoreError):
    """The engine was paused or put to sleep before a pooling request had its result."""


class EngineDeadError(CoreError):
    """The engine has stopped, and serves nothing more."""


def summarize(error: BaseException) -> str:
    """Another library's exception, on one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, CoreError) else f"{type(error).__name__}: {text}"


def printable(text: str) -> str:
    """With control characters escaped, so that a terminal or a log shows them as text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the nearest known name, if one is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""
