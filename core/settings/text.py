"""Paths and text files that users name in settings."""

import io
import os
from pathlib import Path

from core.errors import StartupError


def expand(path: str | Path) -> Path:
    """As `Path.expanduser`, but `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with any line endings."""
    import webencodings

    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    return io.StringIO(text, newline=None).read()  # with every line ending as \n
