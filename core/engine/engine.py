from collections import deque
from collections.abc import Callable

from core.executor.executor import Executor
from core.scheduler.messages import StepResult, Update
from core.scheduler.scheduler import Scheduler
from core.speculation.tally import Tally


class Engine:
    """Token ids in, token ids out. Requests enter and leave through `scheduler`."""

    def __init__(
        self, scheduler: Scheduler, executor: Executor, max_model_len: int, depth: int
    ) -> None:
        """`depth` is how many steps may be launched beyond the one that is waited for."""
        self.scheduler = scheduler
        self.executor = executor
        self.max_model_len = max_model_len
        self._depth = depth
        self._tally = Tally()
        self._in_flight: deque[Callable[[], StepResult]] = deque()

    def step(self) -> list[Update]:
        plan = self.scheduler.plan()
        if plan:
            self._in_flight.append(self.executor.launch(plan))
        if len(self._in_flight) <= (self._depth if plan else 0):
            return []
        result = self._in_flight[0]()  # a step that failed stays in place, and fails again
        self._in_flight.popleft()
        updates = self.scheduler.commit(result)
        self._tally.add(updates)
        return updates
