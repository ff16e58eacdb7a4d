"""The one path from an engine's outputs to a caller, shared by `LLM` and `AsyncLLM`."""

from collections.abc import Callable, Iterable, Mapping

from core.frontend.request_state import RequestState
from core.frontend.stats import RequestTimer, Stats
from core.messages import EngineOutput, EngineRequest

OnOutput = Callable[[RequestState, int], None]
"""Called with a state that has just taken an engine output, and the number of new tokens."""


class OutputProcessor:
    """Applies each engine output to its request's state, which detokenises it and checks for stops.

    It owns the set of unfinished requests. An output for any other id is late, and is dropped.
    It never calls the engine: each method returns what its caller must pass on.
    """

    def __init__(self) -> None:
        self._unfinished: dict[int, tuple[RequestState, OnOutput | None, RequestTimer | None]] = {}

    @property
    def num_unfinished(self) -> int:
        return len(self._unfinished)

    def unfinished_ids(self) -> list[int]:
        return list(self._unfinished)

    def add(
        self,
        states: Iterable[RequestState],
        on_output: OnOutput | None = None,
        stats: Mapping[int, Stats] | None = None,
        arrived_at: float = 0.0,
    ) -> list[EngineRequest]:
        """Start tracking these prompts, and return their requests.

        They are counted, and timed from `arrived_at`, if there are `stats`: by request id, those
        of its replica.
        """
        requests = []
        for state in states:
            for request in state.requests:
                timer = RequestTimer(stats[request.id], request, arrived_at) if stats else None
                self._unfinished[request.id] = (state, on_output, timer)
            requests += state.requests
        return requests

    def process(
        self, outputs: list[EngineOutput], now: float, stats: Stats | None = None
    ) -> list[int]:
        """Apply outputs that arrived at the monotonic time `now`, from the replica with `stats`.

        Returns the requests that a stop string ended. The engine sees only token ids, so it is
        still running them, and the caller must abort them there.
        """
        stopped = []
        for output in outputs:
            if not (tracked := self._unfinished.get(output.id)):
                continue
            state, on_output, timer = tracked
            if timer and stats:
                timer.record(output, now, stats)
            if finish_reason := state.apply(output):
                del self._unfinished[output.id]
                if timer:
                    timer.finish(finish_reason)
                if not output.finish_reason:
                    stopped.append(output.id)
            if on_output:
                on_output(state, len(output.tokens))
        return stopped

    def abort(self, request_ids: Iterable[int]) -> list[int]:
        """Stop tracking these requests, and return those that the engine must still abort."""
        aborted = [request_id for request_id in request_ids if request_id in self._unfinished]
        for request_id in aborted:
            _, _, timer = self._unfinished.pop(request_id)
            if timer:
                timer.finish("abort")
        return aborted
