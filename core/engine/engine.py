from collections import deque
from collections.abc import Callable, Iterable

from core.engine.commands import Command, Reply
from core.engine.connector_link import ConnectorLink
from core.engine.executor import Executor, PendingStep
from core.engine.grammar_queue import GrammarQueue
from core.engine.speculation_stats import SpeculationStats
from core.messages import EngineOutput, EngineRequest
from core.scheduler.scheduler import Scheduler
from core.step.schedule import GrammarMasks, SchedulerOutput


class Engine:
    """The step loop, like vLLM's `EngineCore`. It schedules a step, launches it, and commits an
    earlier one. It sees only token ids."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        max_model_len: int,
        steps_ahead: int,
        run_command: Callable[[Command, Scheduler], Reply],
        connectors: ConnectorLink | None = None,
    ) -> None:
        """`steps_ahead` is how many steps may be launched beyond the one that is waited for."""
        self.scheduler = scheduler
        self.model_runner = executor.model_runner
        self.max_model_len = max_model_len
        self.connectors = connectors
        self._executor = executor
        self._steps_ahead = steps_ahead
        self._run_command = run_command
        self._speculation_stats = SpeculationStats()
        self._grammar_queue = GrammarQueue()
        self._in_flight: deque[PendingStep] = deque()

    @property
    def busy(self) -> bool:
        stepping = self._has_requests or bool(self._in_flight) or self._executor.dp_active
        return stepping or bool(self.connectors and self.connectors.busy)

    @property
    def _has_requests(self) -> bool:
        return self.scheduler.busy or bool(self._grammar_queue)

    def add(self, requests: Iterable[EngineRequest]) -> None:
        self._executor.wake()
        for request in requests:
            (self._grammar_queue if request.grammar else self.scheduler).add(request)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            self._grammar_queue.abort(request_id)
            self.scheduler.abort(request_id)

    def step(self) -> list[EngineOutput]:
        """Schedule and launch the next step, and then commit an earlier one."""
        if self._grammar_queue:
            for request, matcher in self._grammar_queue.take_ready(idle=not self.scheduler.busy):
                self.scheduler.add(request, matcher)
        outputs: list[EngineOutput] = []

        def grammar_masks(drafts: int) -> GrammarMasks:
            """A mask depends on the last step's tokens. By now the device has the next forward
            pass to run, so waiting for them costs it nothing. In a pipeline, the steps in flight
            are those of other requests."""
            while self._in_flight and self.model_runner.is_last_stage:
                outputs.extend(self._commit())
            return self.scheduler.grammar_masks(drafts)

        scheduled = self._schedule()
        pending_step = self._executor.launch(scheduled, self._has_requests, grammar_masks)
        if not pending_step:
            return self._commit() if self._in_flight else self._idle()
        self._in_flight.append(pending_step)
        while len(self._in_flight) > self._steps_ahead:
            outputs += self._commit()
        return outputs

    def finish_steps(self, and_loads: bool = True) -> list[EngineOutput]:
        """Commit every step in flight, before a command. DP ranks first step on together until
        each has been sent that command. `and_loads` also waits for the connectors' loads."""
        outputs: list[EngineOutput] = []
        self._executor.wake()
        while not self._executor.dp_caught_up:
            outputs += self.step()
        while self._in_flight:
            outputs += self._commit()
        if and_loads and self.connectors:
            self.connectors.finish_loads()
        return outputs

    def call(self, command: Command) -> Reply:
        """Run a command on this rank and its followers, and return this rank's reply."""
        assert not self._in_flight
        self._executor.forward(command)
        return self._run_command(command, self.scheduler)

    def close(self) -> None:
        self._grammar_queue.close()
        if self.connectors:
            self.connectors.close()
        self.model_runner.close()

    def _schedule(self) -> SchedulerOutput | None:
        """The connectors' jobs start before the step, which may overwrite pages that they read."""
        if not self.connectors:
            return self.scheduler.schedule()
        self.connectors.poll()
        scheduled = self.scheduler.schedule()
        self.connectors.flush()
        return scheduled

    def _idle(self) -> list[EngineOutput]:
        if self.connectors and self.busy:
            self.connectors.wait()
        return []

    def _commit(self) -> list[EngineOutput]:
        wait = self._in_flight[0]
        result = wait()  # before the pop, so that later calls raise a failed step's error again
        self._in_flight.popleft()
        outputs = self.scheduler.commit(result) if result else []
        if result and result.drafted:
            self._speculation_stats.add(outputs)
        return outputs
