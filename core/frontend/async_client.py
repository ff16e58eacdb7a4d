"""How `AsyncLLM` reaches its engine: outputs cross to the event loop, and become streams."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from core.frontend.output_processor import OutputProcessor
from core.frontend.outputs import RequestOutput
from core.frontend.request_state import RequestState
from core.frontend.rollouts.gate import RequestGate
from core.frontend.stats import Stats, sum_by_group, sum_replicas
from core.frontend.supervision.replica_pool import ReplicaPool
from core.frontend.supervision.supervisor import ReplicaState, Supervisor
from core.messages import EngineOutput
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings

# A stream is paused once its consumer is this many tokens behind, plus so many for each choice.
_MAX_UNREAD_TOKENS = 1024
_MAX_UNREAD_PER_CHOICE = 32


class OutputCollector:
    """The queue between the output processor and the consumer of one stream.

    It queues request states rather than outputs, so a slow consumer gets fewer, larger deltas. If
    the consumer falls far behind, its requests are paused until it has caught up.
    """

    def __init__(self, pool: ReplicaPool, gate: RequestGate, request_ids: list[int]) -> None:
        self._pool, self._gate, self._request_ids = pool, gate, request_ids
        self.ready: dict[RequestState, None] = {}
        """The states that have output to take, as an ordered set."""
        self._waiter: asyncio.Future[None] | None = None
        self._unread_tokens = 0
        self._max_unread = _MAX_UNREAD_TOKENS + _MAX_UNREAD_PER_CHOICE * len(request_ids)
        self._paused = False

    def put(self, state: RequestState, num_tokens: int) -> None:
        if state not in self.ready and state.has_output:
            self.ready[state] = None
            self.wake()
        self._unread_tokens += num_tokens
        if self._unread_tokens > self._max_unread and self.ready and not self._paused:
            self._paused = True
            self._gate.pause(self._request_ids, True)

    def take(self) -> RequestOutput:
        """Return the new output of the state that has been ready longest."""
        state = next(iter(self.ready))
        del self.ready[state]
        output = state.take()
        for choice in output.outputs:
            self._unread_tokens -= len(choice.token_ids)
        return output

    def wait(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Return a future for the next `wake`. The consumer has caught up, so any pause ends."""
        self._pool.check_health()
        if self._paused:
            self._gate.pause(self._request_ids, False)
        self._unread_tokens, self._paused = 0, False
        self._waiter = asyncio.Future(loop=loop)
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class AsyncEngineClient:
    """Sends requests to a replica pool, and streams their outputs on the caller's event loop."""

    def __init__(
        self, settings: EngineSettings, registry: Registry, platform: PlatformEntry
    ) -> None:
        self._output_processor = OutputProcessor()
        self._collectors: set[OutputCollector] = set()  # to wake if the engine dies
        self._loop: asyncio.AbstractEventLoop | None = None
        self.pool = ReplicaPool(settings, registry, platform, self._on_outputs)
        self.gate = RequestGate(self.pool, self._output_processor, self._wake_streams)
        self._replica_stats = own = [Stats() for _ in self.pool.supervisors]
        self._stats = Stats(replicas=own) if len(own) > 1 else own[0]

    def stats(self) -> Stats:
        """Refresh the gauges. A replica's counters and histograms are updated as outputs arrive."""
        for stats, supervisor in zip(self._replica_stats, self.pool.supervisors, strict=True):
            _refresh_gauges(stats, supervisor)
        if self._stats.replicas:
            sum_replicas(self._stats)
        return self._stats

    async def stream(self, states: list[RequestState]) -> AsyncGenerator[RequestOutput, None]:
        """Run these prompts. Closing the generator aborts whichever have not finished."""
        request_ids = [request.id for state in states for request in state.requests]
        loop, remaining = asyncio.get_running_loop(), len(states)
        with self._collecting(request_ids) as collector:
            while not self.gate.is_open:
                await collector.wait(loop)
            try:
                self.gate.on_entry(states)
                arrived_at = time.monotonic()  # before the engine has them, and may answer
                routes = self.pool.add(request for state in states for request in state.requests)
                stats = {key: self._replica_stats[replica] for key, replica in routes.items()}
                self._output_processor.add(states, collector.put, stats, arrived_at)
                while remaining:
                    while not collector.ready:
                        await collector.wait(loop)
                    output = collector.take()
                    remaining -= output.finished
                    yield output
            finally:
                self.pool.abort(self._output_processor.abort(request_ids))

    async def watch(self) -> NoReturn:
        """Wait until the engine stops for good, and raise the cause."""
        with self._collecting([]) as collector:
            while True:  # waiting raises once the engine has stopped
                await collector.wait(asyncio.get_running_loop())

    @contextmanager
    def _collecting(self, request_ids: list[int]) -> Iterator[OutputCollector]:
        self._loop = asyncio.get_running_loop()
        self.pool.check_health()
        self._collectors.add(collector := OutputCollector(self.pool, self.gate, request_ids))
        try:
            yield collector
        finally:
            self._collectors.discard(collector)

    def _on_outputs(self, replica: int, outputs: list[EngineOutput]) -> None:
        """Runs on a supervisor's thread."""
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._process, replica, outputs, time.monotonic())

    def _process(self, replica: int, outputs: list[EngineOutput], now: float) -> None:
        self.pool.abort(self._output_processor.process(outputs, now, self._replica_stats[replica]))
        if self.pool.failure:
            self._wake_streams()

    def _wake_streams(self) -> None:
        for collector in self._collectors:
            collector.wake()


def _refresh_gauges(stats: Stats, supervisor: Supervisor) -> None:
    reports, started = supervisor.scheduler_stats, supervisor.started.result()
    unfinished = len(supervisor.journal)
    stats.running = min(sum(each.running for each in reports), unfinished)
    stats.waiting = unfinished - stats.running
    stats.pages = started.pages * len(reports)  # each DP rank has a cache
    stats.pages_by_group = sum_by_group(started.pages_by_group for _ in reports)
    stats.held_pages = sum(each.held_pages for each in reports)
    # A scheduler reports no groups before its first step, or during a restart.
    held = sum_by_group(each.held_by_group for each in reports)
    stats.held_pages_by_group = dict.fromkeys(stats.pages_by_group, 0) | held
    stats.connectors = sum_by_group(each.connectors for each in reports)
    stats.running_loras = sorted({name for each in reports for name in each.adapters[0]})
    stats.waiting_loras = sorted({name for each in reports for name in each.adapters[1]})
    stats.preemptions = supervisor.preemptions_before_restart + sum(e.preemptions for e in reports)
    stats.restarts, stats.kernel_fallbacks = supervisor.restarts, started.kernel_fallbacks
    stats.ready = supervisor.state is ReplicaState.READY
