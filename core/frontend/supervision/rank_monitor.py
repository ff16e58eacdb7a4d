"""Receives the messages of one replica's ranks, and detects ranks that die, fail or hang."""

import logging
import select
import time
from collections.abc import Iterator
from subprocess import TimeoutExpired

from core.engine.messages import Failed, FromEngine, Heartbeat
from core.errors import CoreError
from core.frontend.supervision.launchers import RankHandle

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 0.3


class RankError(Exception):
    """A rank has died, failed or stalled. The message names it."""

    def __init__(self, message: str, user_message: str | None = None) -> None:
        super().__init__(message)
        self.user_message = user_message
        """The rank's own message, if it raised a CoreError, which needs no further context."""


class RankMonitor:
    """Watches the processes of one replica, from their launch until they are stopped."""

    def __init__(self, handles: list[RankHandle], names: list[str]) -> None:
        self.handles, self.names = handles, names
        self._clock, self._last_poll = 0.0, time.monotonic()
        self._last_message_at, self._ticks = [0.0] * len(handles), [0] * len(handles)
        self._last_progress_at, self._ticks_at_ready = 0.0, [0] * len(handles)

    def reset_progress(self) -> None:
        """Start comparing the ranks' heartbeat ticks, which advance alike only after start-up."""
        self._ticks_at_ready = list(self._ticks)

    def poll(self, wake_fd: int) -> Iterator[tuple[int, FromEngine]]:
        """Wait briefly for messages, or until `wake_fd` is readable. Yields (rank, message)."""
        poller = select.poll()
        poller.register(wake_fd, select.POLLIN)
        for handle in self.handles:
            poller.register(
                handle.channel, select.POLLIN | (select.POLLOUT if handle.channel.unsent else 0)
            )
        events = dict(poller.poll(_POLL_SECONDS * 1000))
        # Timeouts use a clock that gains at most a second a poll. If this process was suspended,
        # as when its container is frozen, that time is not held against the ranks.
        now = time.monotonic()
        self._clock += min(now - self._last_poll, 1)
        self._last_poll = now

        for rank, handle in enumerate(self.handles):
            if handle.channel.fileno() not in events:
                continue
            if handle.channel.unsent:
                handle.channel.flush()
            for message in self._receive(rank):
                self._last_message_at[rank] = self._clock
                if isinstance(message, Failed):
                    raise self._root_cause(rank, message)
                if not isinstance(message, Heartbeat):
                    self._last_progress_at = self._clock
                    yield rank, message
                elif message.ticks != self._ticks[rank]:
                    self._ticks[rank], self._last_progress_at = message.ticks, self._clock

    @property
    def stalled_seconds(self) -> float:
        """For how long a rank has sent no heartbeat, or there has been work and no progress."""
        return self._clock - min(self._last_progress_at, *self._last_message_at)

    def check(self, has_work: bool, timeout: float, flag: str) -> None:
        """Raise if a rank has sent no heartbeat, or there is work and no rank has made progress."""
        if not has_work:
            self._last_progress_at = self._clock
        silences = [self._clock - at for at in self._last_message_at]
        if max(silences) <= timeout and self._clock - self._last_progress_at <= timeout:
            return
        if max(silences) > min(silences) + timeout / 2 or min(silences) > timeout / 2:
            stuck, symptom = self.names[silences.index(max(silences))], "has not answered"
        else:  # the stuck rank has the fewest ticks: the others wait at the next collective
            done = [
                ticks - at_ready
                for ticks, at_ready in zip(self._ticks, self._ticks_at_ready, strict=True)
            ]
            behind = (name for name, n in zip(self.names, done, strict=True) if n == min(done))
            stuck, symptom = " or ".join(behind), "has made no progress"
        raise RankError(f"{stuck} {symptom} within {flag}, {timeout:g} s")

    def stop(self) -> None:
        for handle in self.handles:
            handle.kill()
        for handle, name in zip(self.handles, self.names, strict=True):
            try:
                handle.wait_for_exit()  # its device memory is free only once it has exited
            except TimeoutExpired:
                raise CoreError(
                    f"The engine stopped: {name} cannot be killed, as when its driver has hung. "
                    "Reset the device, or reboot."
                ) from None
            handle.channel.close()

    def _receive(self, rank: int) -> list[FromEngine]:
        try:
            return self.handles[rank].channel.receive_ready()
        except EOFError:
            raise RankError(f"{self.names[rank]} {self.handles[rank].wait_for_exit()}") from None

    def _root_cause(self, rank: int, failure: Failed) -> RankError:
        """Return the error to report for a rank's failure.

        When one rank dies, the others' collectives fail, and their errors may arrive first. So wait
        a moment: if another rank's channel closes, `_receive` raises that death instead.
        """
        grace_ends = time.monotonic() + _GRACE_SECONDS * (len(self.handles) > 1)
        while time.monotonic() < grace_ends:
            for other in set(range(len(self.handles))) - {rank}:
                self._receive(other)
            time.sleep(0.02)
        if failure.traceback:
            log.error("The error of %s:\n%s", self.names[rank], failure.traceback.rstrip())
        user_message = None if failure.traceback else failure.reason
        return RankError(f"{self.names[rank]} failed with {failure.reason}", user_message)
