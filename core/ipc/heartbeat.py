"""A counter of this process's progress. A supervisor restarts ranks whose counter stands still."""

from collections.abc import Iterator
from contextlib import contextmanager

_ticks = 0
_exemptions = 0


def tick() -> None:
    """Record that some work has been done."""
    global _ticks
    _ticks += 1


@contextmanager
def excused() -> Iterator[None]:
    """Count the time spent within as progress. It is for long work that has its own deadline."""
    global _exemptions
    _exemptions += 1
    try:
        yield
    finally:
        _exemptions -= 1


def read() -> int:
    if _exemptions:
        tick()
    return _ticks
