from collections.abc import Callable, Sequence
from functools import partial

from core.engine.dp_sync import DPSync
from core.ipc.channels import Channel
from core.step.schedule import SchedulerOutput, StepResult
from core.worker.messages import WorkerInput, WorkerOutput, read_result
from core.worker.model_runner import ModelRunner
from core.worker.speculation.policy import DraftPolicy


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
        self._fed_back: list[list[int]] = []  # from the last stage, for the next step to carry

    @property
    def dp_active(self) -> bool:
        """Whether other DP ranks need this one to step, even if it has no requests."""
        return bool(self._dp_sync and self._dp_sync.active)

    def wake(self) -> None:
        if self._dp_sync:
            self._dp_sync.wake()

    def launch(
        self, scheduled: SchedulerOutput | None, busy: bool
    ) -> Callable[[], StepResult | None] | None:
        """Queue a step, if there is one. The function returned waits for its result."""
        step = self._worker_input(scheduled) if scheduled else None
        if self._dp_sync and self._dp_sync.active:
            step = self._dp_sync.agree(step, busy)
        if not step:
            return None
        for follower in self._followers:
            follower.send(step)
        return partial(self._collect, step, self.model_runner.submit(step))

    def _worker_input(self, scheduled: SchedulerOutput) -> WorkerInput:
        drafts = self._draft_policy.choose(scheduled) if self._draft_policy else (0, 0)
        fed_back, self._fed_back = self._fed_back, []
        return WorkerInput(scheduled, *drafts, fed_back)

    def _collect(self, step: WorkerInput, wait: Callable[[], WorkerOutput]) -> StepResult | None:
        scheduled, output = step.scheduled, wait()
        if not self.model_runner.samples:  # the last pipeline stage does
            output = self._followers[-1].receive()
            self._fed_back += output.get("fed back", [])
        if self._draft_policy and scheduled.sampled:
            counts = zip(scheduled.sampled, output["matched"], output["proposed"], strict=True)
            for index, matched, proposed in counts:
                if scheduled.token_counts[index] == 1:  # a prefill had no drafts
                    row = scheduled.rows[index]
                    self._draft_policy.record(row, matched, step.samples_per_request, proposed)
        return read_result(step, output) if scheduled.rows else None
