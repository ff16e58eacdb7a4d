"""Hands each of the engine's updates to the call that waits for it."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from core.errors import EngineDeadError
from core.frontend.outputs import RequestOutput
from core.frontend.request_state import RequestState
from core.frontend.stats import Stats, Stopwatch
from core.frontend.supervision.replica_pool import ReplicaPool
from core.messages import EngineOutput
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings

UNREAD_TOKENS = 1024
UNREAD_PER_CHOICE = 32
"""A call whose reader is so far behind is paused until it has caught up."""


@dataclass(eq=False)
class _Reader:
    """One call's consumer. While it is slow, its news merges in the generations."""

    ids: list[int]
    waiting: asyncio.Future[None] | None = None
    ready: dict[RequestState, None] = field(default_factory=dict)
    unread: int = 0
    paused: bool = False

    def wake(self) -> None:
        if self.waiting and not self.waiting.done():
            self.waiting.set_result(None)


class OutputProcessor:
    def __init__(
        self, settings: EngineSettings, registry: Registry, platform: PlatformEntry
    ) -> None:
        self._routes: dict[int, tuple[RequestState, _Reader, Stopwatch]] = {}
        self._readers: set[_Reader] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stats = Stats()
        self.fleet = ReplicaPool(settings, registry, platform, self._hand_over)

    def stats(self) -> Stats:
        stats, load = self._stats, self.fleet.load()
        stats.running = min(load.running, len(self._routes))
        stats.waiting = len(self._routes) - stats.running
        stats.pages, stats.held_pages = self.fleet.pages, load.held_pages
        stats.preemptions, stats.restarts = load.preemptions, self.fleet.restarts
        stats.kernel_fallbacks = self.fleet.kernel_fallbacks
        return stats

    async def stream(self, generations: list[RequestState]) -> AsyncGenerator[RequestOutput, None]:
        requests = [(request, each) for each in generations for request in each.requests]
        reader = self._listen([request.id for request, _ in requests])
        self._routes |= {r.id: (each, reader, Stopwatch(self._stats, r)) for r, each in requests}
        try:
            self.fleet.add(request for request, _ in requests)
            remaining = len(generations)
            while remaining:
                while not reader.ready:
                    await self._wait(reader)
                generation = next(iter(reader.ready))
                del reader.ready[generation]
                output = generation.take()
                for choice in output.outputs:
                    reader.unread -= len(choice.token_ids)
                remaining -= output.finished
                yield output
        finally:
            self._readers.discard(reader)
            aborted = [request_id for request_id in reader.ids if request_id in self._routes]
            for request_id in aborted:
                self._routes.pop(request_id)[2].finish("abort")
            self.fleet.abort(aborted)

    async def watch(self) -> NoReturn:
        reader = self._listen([])
        try:
            await self._wait(reader)
        finally:
            self._readers.discard(reader)
        raise EngineDeadError(self.fleet.failure)

    def _listen(self, ids: list[int]) -> _Reader:
        self._loop = asyncio.get_running_loop()
        self.fleet.check()
        self._readers.add(reader := _Reader(ids))
        return reader

    def _wait(self, reader: _Reader) -> asyncio.Future[None]:
        self.fleet.check()
        if reader.paused:
            self.fleet.pause(reader.ids, False)
        reader.unread, reader.paused = 0, False
        reader.waiting = asyncio.Future(loop=self._loop)
        return reader.waiting

    def _hand_over(self, updates: list[EngineOutput]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed, and its readers with it
                self._loop.call_soon_threadsafe(self._deliver, updates, time.monotonic())

    def _deliver(self, updates: list[EngineOutput], now: float) -> None:
        stopped = []
        for update in updates:
            if not (route := self._routes.get(update.id)):
                continue
            generation, reader, stopwatch = route
            stopwatch.record(update, now)
            if generation.apply(update):
                stopped.append(update.id)
            if update.id not in generation.unfinished:
                del self._routes[update.id]
                stopwatch.finish(generation.finish_reason(update.id))
            if generation.has_news:
                reader.ready[generation] = None
                reader.wake()
            reader.unread += len(update.tokens)
            behind = reader.unread > UNREAD_TOKENS + UNREAD_PER_CHOICE * len(reader.ids)
            if behind and reader.ready and not reader.paused:
                reader.paused = True
                self.fleet.pause(reader.ids, True)
        self.fleet.abort(stopped)
        if self.fleet.failure:
            for reader in self._readers:
                reader.wake()
