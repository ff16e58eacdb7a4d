"""Finds the request that keeps crashing an engine, if there is one.

Most crashes are no request's fault, so after a first one everything resumes together. Prompts that
were in the engine for two crashes are suspects. They run one group at a time for a few steps, and a
group that crashes is split again, until one prompt crashes twice alone. A prompt is judged
together with all its choices.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_STEPS = 3  # more than can be in flight at once
_PATIENCE_STEPS = 128  # choices that are not running by then do not fit beside the others
_GROUPS = 8  # more than two, since a group that passes costs a few steps, and a crash a restart
_MAX_CRASHES_ALONE = 4  # for a prompt that makes progress each time, and crashes later


@dataclass(eq=False, slots=True)
class CrashHistory:
    """The crashes during which one prompt was in an engine."""

    crashes: int = 0
    crashes_alone: int = 0
    crashes_alone_since_progress: int = 0
    quarantines: int = 0
    steps_left: dict[int, int] = field(default_factory=dict)
    """By request id: the steps that its choices have yet to survive since the last crash."""
    first_choice_steps: int = 0
    """The steps of the choice that was the first to have none left."""
    first_choice: int | None = None

    @property
    def is_suspect(self) -> bool:
        return self.crashes > 1

    def count_step(self, request_id: int) -> None:
        if (left := self.steps_left.pop(request_id, 0)) > 1:
            self.steps_left[request_id] = left - 1
            return
        if self.first_choice in (None, request_id):
            self.first_choice = request_id
            self.first_choice_steps += 1
        if self.first_choice_steps > _PATIENCE_STEPS or not self.steps_left:
            self.steps_left.clear()
            self.crashes_alone_since_progress = 0

    def expect_steps(self, request_ids: Sequence[int]) -> None:
        """A prompt that has passed a quarantine before runs longer, in case it crashes later."""
        steps = _STEPS * 4 ** min(3, max(0, self.quarantines - 1))
        self.steps_left = dict.fromkeys(request_ids, steps)
        self.first_choice, self.first_choice_steps = None, 0


class Quarantine:
    """The groups of suspects that have yet to run, while all other requests wait."""

    def __init__(self) -> None:
        self._groups: deque[set[CrashHistory]] = deque()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def current_group(self) -> set[CrashHistory] | None:
        """The only prompts that may run now, or None if all may.

        A prompt that has passed leaves its group, since the rest may need its rows and pages.
        """
        while self._groups:
            if group := {prompt for prompt in self._groups[0] if prompt.steps_left}:
                return group
            self._groups.popleft()
        return None

    def record_crash(
        self, prompts: Mapping[CrashHistory, Sequence[int]], queued: set[CrashHistory]
    ) -> CrashHistory | None:
        """Take note of the prompts that were in the engine. Returns the one to fail, if any.

        Each has the ids of those choices that may have been running. The `queued` prompts were too
        far back to be running, so they are suspected only once the others have been tried.
        """
        alone = len(prompts) == 1
        for prompt in prompts:
            prompt.crashes += 1
            prompt.crashes_alone += alone
            prompt.crashes_alone_since_progress += alone
            if alone and (
                prompt.crashes_alone_since_progress > 1
                or prompt.crashes_alone == _MAX_CRASHES_ALONE
            ):
                return prompt

        suspects = [p for p in prompts if p.is_suspect and (p not in queued or p.crashes > 2)]
        if not self._groups:
            for prompt in suspects:
                prompt.quarantines += 1
        elif suspects:
            self._groups.popleft()  # the group that crashed, which is split below
        for prompt, request_ids in prompts.items():
            prompt.expect_steps(request_ids)
        size = max(1, -(-len(suspects) // _GROUPS))
        starts = reversed(range(0, len(suspects), size))
        self._groups.extendleft(set(suspects[start : start + size]) for start in starts)
        return None
