from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from core.engine.commands import Call, Command
from core.engine.dp_sync import DPSync
from core.ipc.channels import Channel
from core.step.schedule import GrammarMasks, SchedulerOutput, StepResult
from core.worker.messages import WorkerInput, WorkerOutput, read_result
from core.worker.model_runner import ModelRunner
from core.worker.speculation.policy import DraftPolicy

T = TypeVar("T")

PendingStep = Callable[[], StepResult | None]
"""Waits for a launched step. The result is None if this rank ran only padding."""


class Executor:
    """Runs each scheduled step on every rank: on the leader's own model runner, and on its
    followers' over their channels."""

    def __init__(
        self,
        model_runner: ModelRunner,
        draft_policy: DraftPolicy | None,
        followers: Sequence[Channel[WorkerOutput]] = (),
        dp_sync: DPSync | None = None,
    ) -> None:
        self.model_runner = model_runner
        self._draft_policy, self._followers, self._dp_sync = draft_policy, followers, dp_sync
        self._last_stage_tokens: list[list[int]] = []  # for the next step to carry to the others

    @property
    def dp_active(self) -> bool:
        """Whether other DP ranks need this one to step, even if it has no requests."""
        return bool(self._dp_sync and self._dp_sync.active)

    @property
    def dp_caught_up(self) -> bool:
        """Whether the other DP ranks have had every message that this one has."""
        return not self._dp_sync or self._dp_sync.caught_up

    def forward(self, command: Command) -> None:
        """Have the followers run a command, after the steps that they have been sent."""
        if self._followers:
            self._broadcast(Call.pack(command))

    def wake(self) -> None:
        if self._dp_sync:
            self._dp_sync.wake()

    def launch(
        self,
        scheduled: SchedulerOutput | None,
        has_requests: bool,
        grammar_masks: Callable[[int], GrammarMasks],
    ) -> PendingStep | None:
        """Queue a step, if there is one. All DP ranks keep stepping while any `has_requests`.

        If the step has grammars, `grammar_masks` is called with the number of drafts to verify,
        while the forward pass runs.
        """
        step = self._worker_input(scheduled) if scheduled else None
        if self._dp_sync and self._dp_sync.active:
            step = self._dp_sync.sync_step_size(step, has_requests)
        if not step:
            return None
        drafts = self._broadcast(step).drafts_to_verify
        wait = self.model_runner.submit(step, lambda: self._broadcast(grammar_masks(drafts)))
        return partial(self._collect, step, wait)

    def _broadcast(self, message: T) -> T:
        for follower in self._followers:
            follower.send(message)
        return message

    def _worker_input(self, scheduled: SchedulerOutput) -> WorkerInput:
        policy = self._draft_policy
        drafts = policy.choose(scheduled)._asdict() if policy else {}
        last_stage_tokens, self._last_stage_tokens = self._last_stage_tokens, []
        return WorkerInput(scheduled, last_stage_tokens=last_stage_tokens, **drafts)

    def _collect(self, step: WorkerInput, wait: Callable[[], WorkerOutput]) -> StepResult | None:
        scheduled, output = step.scheduled, wait()
        if not self.model_runner.is_last_stage:  # the output comes from that stage
            output = self._followers[-1].receive()
            self._last_stage_tokens += output.get("last stage tokens", [])
        if self._draft_policy and scheduled.sampled:
            for index, samples in zip(scheduled.sampled, output["samples"], strict=True):
                if scheduled.token_counts[index] == 1:  # a prefill had no drafts
                    row, (matched, proposed) = scheduled.rows[index], samples[-2:]
                    self._draft_policy.record(row, matched, step.samples_per_request, proposed)
        return read_result(step, output) if scheduled.rows else None
