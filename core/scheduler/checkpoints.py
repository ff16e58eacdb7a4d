"""Where a request takes checkpoints, so that later requests get prefix hits.

A window or a recurrent state does not remember every position, so a prefix hit needs a checkpoint
of it at exactly the position where the hit ends. Memory allows few, so they are taken where reuse
happens. Every position here is at a page boundary, and is counted in pages.
"""

from dataclasses import dataclass

ROLLING_TOKENS = 32
"""The distance between the checkpoints of an answer, whose end is not known in advance."""

_PROMPT_MARGIN = 16  # tokens; a chat's next turn may rewrite the last few, such as `<think>`
_INTERVAL_TOKENS = 2048
_MAX_INTERVALS = 8


@dataclass(frozen=True, slots=True)
class Checkpoints:
    """The checkpoint positions of one request."""

    fixed: frozenset[int] = frozenset()
    """Those in its prompt."""
    rolling_from: int = 0
    rolling_step: int = 0
    """Beyond `rolling_from`, each multiple of this is one. Each supersedes the one before."""

    def is_rolling(self, position: int) -> bool:
        step = self.rolling_step
        return bool(step) and position > self.rolling_from and position % step == 0

    def __contains__(self, position: int) -> bool:
        return position in self.fixed or self.is_rolling(position)


def rolling_step(page_size: int) -> int:
    return max(1, ROLLING_TOKENS // page_size)


def choose_checkpoints(
    length: int, hit: int, branch: int, page_size: int, room: int
) -> Checkpoints:
    """For a prompt of `length` tokens that resumes at `hit`, and branches from others at `branch`.

    The positions are the prompt's end, the branch point, and a few intervals in a long prompt.
    The hit is listed too, since it has just proved useful. The cache has `room` for so many
    checkpoints, and the intervals take at most a quarter of it, lest they evict the others.
    """
    end = max(hit, (length - _PROMPT_MARGIN) // page_size)
    parts = 1 + min(_MAX_INTERVALS, room // 4)
    interval = -(-length // (parts * _INTERVAL_TOKENS)) * _INTERVAL_TOKENS
    step = max(1, interval // page_size)
    positions = {hit, branch, end, *range(step, end, step)}
    fixed = frozenset(each for each in positions if each >= max(hit, 1))
    return Checkpoints(fixed, end, rolling_step(page_size))
