"""A leader's half of a step: it makes a job of the plan, and hands it to every rank."""

from collections.abc import Callable, Sequence
from functools import partial

from core.engine.dp_sync import DPSync
from core.ipc.channels import Channel
from core.step.schedule import SchedulerOutput, StepResult
from core.worker.messages import WorkerInput, WorkerOutput, read_result
from core.worker.model_runner import ModelRunner
from core.worker.speculation.policy import DraftPolicy


class Executor:
    def __init__(
        self,
        model_runner: ModelRunner,
        policy: DraftPolicy | None,
        followers: Sequence[Channel[WorkerOutput]] = (),
        lockstep: DPSync | None = None,
    ) -> None:
        self.model_runner = model_runner
        self._policy, self._followers, self._lockstep = policy, followers, lockstep
        self._wanted: dict[int, int] = {}  # for rows that want logprobs, how many alternatives
        self._news: list[list[int]] = []

    @property
    def awaited(self) -> bool:
        """Whether other lanes need this one to step, even if it has no requests."""
        return bool(self._lockstep and self._lockstep.active)

    def wake(self) -> None:
        if self._lockstep:
            self._lockstep.wake()

    def launch(
        self, plan: SchedulerOutput | None, busy: bool
    ) -> Callable[[], StepResult | None] | None:
        """Queue a step, if there is one. The function returned waits for it."""
        job = self._job(plan) if plan else None
        if self._lockstep and self._lockstep.active:
            job = self._lockstep.agree(job, busy)
        if not job:
            return None
        for follower in self._followers:
            follower.send(job)
        return partial(self._finish, job, self.model_runner.submit(job))

    def _job(self, plan: SchedulerOutput) -> WorkerInput:
        for new in plan.admissions:
            self._wanted.pop(new.row, None)
            if new.sampling.logprobs is not None:
                self._wanted[new.row] = new.sampling.logprobs
        rows = enumerate(plan.rows[entry] for entry in plan.sampled) if self._wanted else ()
        tops = {i: self._wanted[row] for i, row in rows if row in self._wanted}
        checked, proposed = self._policy.choose(plan) if self._policy else (0, 0)
        news, self._news = self._news, []
        return WorkerInput(plan, tops, checked, proposed, news)

    def _finish(self, job: WorkerInput, wait: Callable[[], WorkerOutput]) -> StepResult | None:
        plan, outcome = job.plan, wait()
        if not self.model_runner.samples:
            outcome = self._followers[-1].receive()
            self._news += outcome.get("news", [])
        if self._policy and plan.sampled:
            records = zip(plan.sampled, outcome["streaks"], outcome["offered"], strict=True)
            for entry, streak, offered in records:
                if plan.counts[entry] == 1:  # a prefill had no drafts to be judged by
                    self._policy.record(plan.rows[entry], streak, job.width, offered)
        return read_result(job, outcome) if plan.rows else None
