from collections import deque
from collections.abc import Callable, Iterable

from core.engine.executor import Executor
from core.engine.grammar_queue import GrammarQueue
from core.engine.speculation_stats import SpeculationStats
from core.messages import EngineOutput, EngineRequest
from core.scheduler.scheduler import Scheduler
from core.step.schedule import StepResult


class Engine:
    """Token ids in, token ids out."""

    def __init__(
        self, scheduler: Scheduler, executor: Executor, max_model_len: int, depth: int
    ) -> None:
        """`depth` is how many steps may be launched beyond the one that is waited for."""
        self.scheduler = scheduler
        self.model_runner = executor.model_runner
        self.max_model_len = max_model_len
        self._executor = executor
        self._depth = depth
        self._tally = SpeculationStats()
        self._compiling = GrammarQueue()
        self._in_flight: deque[Callable[[], StepResult | None]] = deque()

    @property
    def busy(self) -> bool:
        return self._has_requests or bool(self._in_flight) or self._executor.awaited

    @property
    def _has_requests(self) -> bool:
        return self.scheduler.busy or bool(self._compiling)

    def add(self, requests: Iterable[EngineRequest]) -> None:
        self._executor.wake()
        for request in requests:
            (self._compiling if request.grammar else self.scheduler).add(request)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            self._compiling.abort(request_id)
            self.scheduler.abort(request_id)

    def step(self) -> list[EngineOutput]:
        if self._compiling:
            for request, guide in self._compiling.take(idle=not self.scheduler.busy):
                self.scheduler.add(request, guide)
        plan = self.scheduler.schedule()
        if launched := self._executor.launch(plan, self._has_requests):
            self._in_flight.append(launched)
        # A grammar's next mask needs this step's token. A pipeline has other batches to run.
        waits = not launched or (plan and plan.masks and self.model_runner.samples)
        updates = []
        while len(self._in_flight) > (0 if waits else self._depth):
            updates += self._commit()
            if not launched:
                break
        return updates

    def close(self) -> None:
        self._compiling.close()
        self.model_runner.close()

    def _commit(self) -> list[EngineOutput]:
        result = self._in_flight[0]()  # a step that failed stays in place, and fails again
        self._in_flight.popleft()
        updates = self.scheduler.commit(result) if result else []
        self._tally.add(updates)
        return updates
