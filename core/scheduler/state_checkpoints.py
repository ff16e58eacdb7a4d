"""Where a request takes state checkpoints, so that later requests get prefix hits.

A window or a recurrent state does not remember every boundary, so a prefix hit needs a checkpoint
of it exactly where the hit ends. Memory allows few, so they are taken where reuse
happens. Each is at a page boundary, which is given as a number of whole pages.
"""

from dataclasses import dataclass

from core.step.pages import cdiv

ROLLING_TOKENS = 32
"""The distance between the checkpoints of an answer, whose end is not known in advance."""

_PROMPT_MARGIN = 16  # tokens; a chat's next turn may rewrite the last few, such as `<think>`
_INTERVAL_TOKENS = 2048
_MAX_INTERVALS = 8


@dataclass(frozen=True, slots=True)
class StateCheckpoints:
    """The page boundaries at which one request takes checkpoints."""

    fixed: frozenset[int] = frozenset()
    """Those in its prompt."""
    rolling_from: int = 0
    rolling_pages: int = 0
    """Beyond `rolling_from`, each multiple of this is a checkpoint, and supersedes the last."""

    def is_rolling(self, boundary: int) -> bool:
        step = self.rolling_pages
        return bool(step) and boundary > self.rolling_from and boundary % step == 0

    def __contains__(self, boundary: int) -> bool:
        return boundary in self.fixed or self.is_rolling(boundary)


def rolling_pages(page_size: int) -> int:
    """The distance between an answer's checkpoints, in pages."""
    return max(1, ROLLING_TOKENS // page_size)


def choose_checkpoints(
    length: int, hit: int, branch: int, page_size: int, room: int
) -> StateCheckpoints:
    """For a prompt of `length` tokens that resumes at `hit`, and branches from others at `branch`.

    The boundaries are the prompt's end, the branch point, and a few intervals in a long prompt.
    The hit is listed too, since it has just proved useful. `room` is how many checkpoints the cache
    can hold. The intervals take at most a quarter of that, so that they do not evict the others.
    """
    end = max(hit, (length - _PROMPT_MARGIN) // page_size)
    parts = 1 + min(_MAX_INTERVALS, room // 4)
    interval = cdiv(length, parts * _INTERVAL_TOKENS) * _INTERVAL_TOKENS
    step = max(1, interval // page_size)
    boundaries = {hit, branch, end, *range(step, end, step)}
    fixed = frozenset(each for each in boundaries if each >= max(hit, 1))
    return StateCheckpoints(fixed, end, rolling_pages(page_size))
