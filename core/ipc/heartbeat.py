"""Signs that this process is getting somewhere. A supervisor restarts ranks that show none."""

from collections.abc import Iterator
from contextlib import contextmanager

_ticks = 0
_excuses = 0


def tick() -> None:
    global _ticks
    _ticks += 1


@contextmanager
def excused() -> Iterator[None]:
    """For long work that has a deadline of its own."""
    global _excuses
    _excuses += 1
    try:
        yield
    finally:
        _excuses -= 1


def read() -> int:
    if _excuses:
        tick()
    return _ticks
