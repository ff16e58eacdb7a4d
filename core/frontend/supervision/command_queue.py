"""The commands that one replica has yet to run, and those that it runs again after a restart."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from core.engine.commands import Call, CommandError, Reply
from core.errors import EngineDeadError, StartupError

Results = Future[list[Any]]
"""What a command returned on each rank."""


@dataclass
class _Entry:
    call: Call
    results: Results | None
    """None when the command is being replayed after a restart."""
    keep_as: str | None = None
    forget: Sequence[str] = ()
    crashes: int = 0
    replies: dict[int, Reply] = field(default_factory=dict)


class CommandQueue:
    """Owns a replica's commands, which run one at a time, in order.

    Any thread may `add`. The rest is for the supervisor's thread.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks, self._lock = ranks, threading.Lock()
        self._entries: deque[_Entry] = deque()
        self._kept: dict[str, Call] = {}
        self._sent = False  # whether the ranks have the first entry
        self._failure: str | None = None

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, call: Call, keep_as: str | None, forget: Sequence[str]) -> Results:
        results = Results()
        with self._lock:
            if self._failure:
                results.set_exception(EngineDeadError(self._failure))
            else:
                self._entries.append(_Entry(call, results, keep_as, forget))
        return results

    def take_pending(self) -> Call | None:
        """Return the command to send now, if there is one and none is running."""
        if self._sent or not self._entries:
            return None
        self._sent = True
        return self._entries[0].call

    def record(self, rank: int, reply: Reply) -> None:
        """Take a rank's reply. Raises StartupError if a replayed command was refused."""
        entry = self._entries[0]
        entry.replies[rank] = reply
        if len(entry.replies) < self._ranks:
            return
        self._entries.popleft()
        self._sent = False
        try:
            values = [entry.replies[each].result() for each in range(self._ranks)]
        except CommandError as error:
            if not entry.results:
                raise StartupError(str(error)) from None
            entry.results.set_exception(error)
            return
        for key in entry.forget:
            self._kept.pop(key, None)
        if entry.keep_as:
            self._kept[entry.keep_as] = entry.call
        if entry.results:
            entry.results.set_result(values)

    def record_crash(self, cause: str) -> None:
        """Queue the kept commands first. The one that was running gets one more try."""
        if self._sent and (entry := self._entries[0]).results:
            entry.replies.clear()
            entry.crashes += 1
            if entry.crashes > 1:
                self._entries.popleft()
                entry.results.set_exception(CommandError(f"It stopped the engine twice: {cause}."))
        with self._lock:
            waiting = [entry for entry in self._entries if entry.results]
            self._entries = deque([*(_Entry(call, None) for call in self._kept.values()), *waiting])
            self._sent = False

    def close(self, reason: str) -> None:
        """Fail every command, now and later, because the replica has stopped for good."""
        with self._lock:
            self._failure, entries, self._entries = reason, self._entries, deque()
        for entry in entries:
            if entry.results:
                entry.results.set_exception(EngineDeadError(reason))


def gather(replicas: Sequence[Results]) -> Results:
    """Join the replicas' results, once all have come. A replica that has stopped is left out."""
    joined, lock, left = Results(), threading.Lock(), set(replicas)
    joined.set_running_or_notify_cancel()  # a command cannot be taken back

    def on_done(done: Results) -> None:
        with lock:
            left.remove(done)
            if left:
                return
        alive = [each for each in replicas if not isinstance(each.exception(), EngineDeadError)]
        try:
            joined.set_result([value for each in alive or replicas for value in each.result()])
        except (CommandError, EngineDeadError) as error:
            joined.set_exception(error)

    for each in replicas:
        each.add_done_callback(on_done)
    return joined
