"""Runs cases in worker processes, so that a crash or a hang costs only its own case."""

import select
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from core.cli.selftest.messages import Case, Job, Outcome, Result
from core.cli.selftest.settings import SelftestSettings
from core.ipc.process import Child, describe_exit

_LOG_LINES = 40


@dataclass(frozen=True)
class _Running:
    """A worker and the job that it was given."""

    worker: Child[Outcome]
    job: Job
    began: float


class WorkerPool:
    """Workers that last from case to case, since importing torch takes longer than most cases."""

    def __init__(self, settings: SelftestSettings, scratch: Path) -> None:
        self.survives_failures = False
        """Whether a worker is used again after a failure, which may have left a GPU unusable."""
        self.tried: set[str] = set()
        self._settings, self._scratch = settings, scratch
        self._idle: list[Child[Outcome]] = []
        self._running: list[_Running] = []
        self._numbers = count()

    def run(self, cases: list[Case], jobs: int) -> Iterator[Result]:
        """Yields each result as it comes."""
        waiting = deque(cases)
        while cases and len(self._idle) > jobs:  # which frees their share of the device
            self._idle.pop().stop()
        while waiting or self._running:
            while waiting and len(self._running) < jobs:
                self._start(waiting.popleft(), jobs)
            ready = select.select([each.worker.channel for each in self._running], [], [], 1)[0]
            for running in list(self._running):
                late = time.monotonic() - running.began > self._settings.case_timeout
                if late or running.worker.channel in ready:
                    yield self._collect(running, running.worker.channel in ready)

    def close(self) -> None:
        for worker in [*self._idle, *(each.worker for each in self._running)]:
            worker.stop()

    def _start(self, case: Case, jobs: int) -> None:
        worker = self._idle.pop() if self._idle else Child("core.cli.selftest.worker", Outcome)
        (log := self._scratch / f"{next(self._numbers)}.log").touch()
        settings = self._settings.model_dump_json()
        job = Job(case, settings, str(self._scratch), str(log), jobs, sorted(self.tried))
        self._running.append(_Running(worker, job, time.monotonic()))
        worker.channel.post(job)  # if the worker is dead, receiving says so

    def _collect(self, running: _Running, answered: bool) -> Result:
        worker, reusable = running.worker, False
        limit = self._settings.case_timeout
        outcome = Outcome(f"did not end in {limit:g} s, which --case-timeout sets", "fail")
        if answered:
            try:
                outcome = worker.channel.receive()
                reusable = outcome.status != "fail" or self.survives_failures
            except EOFError:
                outcome = Outcome(f"its process {describe_exit(worker.exit_status())}", "fail")
        self._running.remove(running)
        if reusable:
            self._idle.append(worker)
        else:
            worker.stop()
        result = Result(running.job.case.name, outcome, round(time.monotonic() - running.began, 1))
        if outcome.status == "fail":
            result.log = _excerpt(Path(running.job.log).read_text(errors="replace"))
        return result


def _excerpt(log: str) -> str:
    """The last lines, or the first of a crash's stack dump, which has the innermost call first."""
    if (crash := log.find("Fatal Python error")) >= 0:
        return "\n".join(log[crash:].splitlines()[:_LOG_LINES])
    return "\n".join(log.splitlines()[-_LOG_LINES:])
