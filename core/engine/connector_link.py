"""Carries the jobs of KV connectors from a leader to its ranks, and their replies back.

Jobs go on the channel of the steps, which orders the two. Replies have channels of their own, since
they come at any time, also to an idle engine.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from core.connectors import CacheView, SchedulerContext, WorkerConnector
from core.ipc import heartbeat
from core.ipc.channels import Channel
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.connector import OnReplies
from core.scheduler.connector_manager import ConnectorManager

_IDLE_WAIT = 0.005


class ConnectorJob(Struct, tag=True):
    """A message from the scheduler's half of a connector to its other half, on every rank."""

    id: int
    connector: int
    payload: bytes

    def run(
        self, connectors: Sequence[WorkerConnector], send: Callable[["JobReply"], None]
    ) -> None:
        connectors[self.connector].run(self.payload, lambda data: send(JobReply(self.id, data)))


class JobReply(Struct, array_like=True):
    """One rank's answer to a job."""

    id: int
    payload: bytes


class ConnectorLink:
    """A leader's connection between the two halves of its connectors."""

    def __init__(
        self,
        connectors: Sequence[WorkerConnector],
        descriptions: Sequence[Sequence[bytes]],
        cache: KVCacheManager,
        followers: Sequence[Channel[Any]],
        reply_channels: Sequence[Channel[JobReply]],
    ) -> None:
        """`descriptions` has, for each connector, what each rank's `attach` returned."""
        self._connectors, self._followers = connectors, followers
        self._ids = itertools.count()
        self._outbox: deque[ConnectorJob] = deque()
        self._inbox: deque[tuple[int, JobReply]] = deque()  # with the rank that sent each
        self._awaited: dict[int, tuple[OnReplies, dict[int, bytes]]] = {}
        self._woken = threading.Event()
        self.on_wake: Callable[[], None] = lambda: None
        """Called on any thread when the link has become busy."""
        view = CacheView(cache)
        halves = [
            connector.scheduler_half(
                SchedulerContext(view, partial(self._submit, number), self._wake), ranks
            )
            for number, (connector, ranks) in enumerate(zip(connectors, descriptions, strict=True))
        ]
        self.manager = ConnectorManager(cache, halves)
        for rank, channel in enumerate(reply_channels, 1):
            threading.Thread(target=self._listen, args=(rank, channel), daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._outbox) or self._woken.is_set() or self.manager.busy

    def poll(self) -> None:
        """Hand the connectors the replies that are complete."""
        self._woken.clear()
        while self._inbox:
            rank, reply = self._inbox.popleft()
            if awaited := self._awaited.get(reply.id):
                on_replies, replies = awaited
                replies[rank] = reply.payload
                if len(replies) > len(self._followers):
                    del self._awaited[reply.id]
                    on_replies([replies[each] for each in sorted(replies)])
        self.manager.poll()

    def flush(self) -> None:
        """Start the jobs that have been submitted, on every rank."""
        self.manager.report_evictions()
        while self._outbox:
            job = self._outbox.popleft()
            for follower in self._followers:
                follower.send(job)
            job.run(self._connectors, partial(self._receive, 0))

    def wait(self) -> None:
        """With no step to run, wait a moment for news, so that the engine does not spin."""
        self._woken.wait(_IDLE_WAIT)
        if self.manager.busy:  # a connector has deadlines of its own
            heartbeat.tick()

    def finish_loads(self) -> None:
        """Wait until no load holds pages."""
        self.flush()
        while self.manager.loading:
            self.wait()
            self.poll()
            self.flush()

    def close(self) -> None:
        for connector in self._connectors:
            connector.close()

    def _submit(self, connector: int, payload: bytes, on_replies: OnReplies | None) -> None:
        self._outbox.append(job := ConnectorJob(next(self._ids), connector, payload))
        if on_replies:
            self._awaited[job.id] = on_replies, {}

    def _receive(self, rank: int, reply: JobReply) -> None:
        self._inbox.append((rank, reply))
        self._wake()

    def _wake(self) -> None:
        self._woken.set()
        self.on_wake()

    def _listen(self, rank: int, channel: Channel[JobReply]) -> None:
        with suppress(EOFError):  # the supervisor sees for itself that the rank is gone
            while True:
                self._receive(rank, channel.receive())
