"""One life of a replica's processes, and the watch that is kept on them."""

import logging
import select
import time
from collections.abc import Iterator
from subprocess import TimeoutExpired

from core.engine.messages import Failed, FromEngine, Heartbeat
from core.errors import CoreError
from core.frontend.supervision.launchers import Peer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 0.3


class RankError(Exception):
    """A rank has died, failed or stalled. The message names it."""

    def __init__(self, message: str, refusal: str | None = None) -> None:
        super().__init__(message)
        self.refusal = refusal
        """Its own words, if they are the whole story."""


class Ranks:
    def __init__(self, peers: list[Peer], names: list[str]) -> None:
        self.peers, self._names = peers, names
        self._clock, self._last_poll = 0.0, time.monotonic()
        self._heard, self._ticks = [0.0] * len(peers), [0] * len(peers)
        self._progressed, self._base = 0.0, [0] * len(peers)

    def start_counting(self) -> None:
        """Ranks do different work as they start, and the same from then on."""
        self._base = list(self._ticks)

    def poll(self, wake: int) -> Iterator[tuple[int, FromEngine]]:
        """Wait a moment for messages, or for the descriptor `wake`."""
        poller = select.poll()
        poller.register(wake, select.POLLIN)
        for peer in self.peers:
            poller.register(
                peer.channel, select.POLLIN | (select.POLLOUT if peer.channel.unsent else 0)
            )
        stirred = dict(poller.poll(_POLL_SECONDS * 1000))
        # If this process was paused, as with a whole container, that is not the ranks' fault.
        now = time.monotonic()
        self._clock += min(now - self._last_poll, 1)
        self._last_poll = now

        for rank, peer in enumerate(self.peers):
            if peer.channel.fileno() not in stirred:
                continue
            if peer.channel.unsent:
                peer.channel.flush()
            for message in self._receive(rank):
                self._heard[rank] = self._clock
                if isinstance(message, Failed):
                    raise self._blame(rank, message)
                if not isinstance(message, Heartbeat):
                    self._progressed = self._clock
                    yield rank, message
                elif message.ticks != self._ticks[rank]:
                    self._ticks[rank], self._progressed = message.ticks, self._clock

    def check(self, working: bool, deadline: float, flag: str) -> None:
        """Every rank must keep beating; and while there is work, one of them must get on."""
        if not working:
            self._progressed = self._clock
        silences = [self._clock - heard for heard in self._heard]
        if max(silences) <= deadline and self._clock - self._progressed <= deadline:
            return
        if max(silences) > min(silences) + deadline / 2 or min(silences) > deadline / 2:
            stuck, symptom = self._names[silences.index(max(silences))], "has not answered"
        else:  # the others went on to the next collective, and wait there
            done = [ticks - base for ticks, base in zip(self._ticks, self._base, strict=True)]
            behind = (name for name, n in zip(self._names, done, strict=True) if n == min(done))
            stuck, symptom = " or ".join(behind), "has made no progress"
        raise RankError(f"{stuck} {symptom} within {flag}, {deadline:g} s")

    def stop(self) -> None:
        for peer in self.peers:
            peer.kill()
        for peer, name in zip(self.peers, self._names, strict=True):
            try:
                peer.fate()  # by which time its device is free
            except TimeoutExpired:
                raise CoreError(
                    f"The engine stopped: {name} cannot be killed, as when its driver has hung. "
                    "Reset the device, or reboot."
                ) from None
            peer.channel.close()

    def _receive(self, rank: int) -> list[FromEngine]:
        try:
            return self.peers[rank].channel.receive_ready()
        except EOFError:
            raise RankError(f"{self._names[rank]} {self.peers[rank].fate()}") from None

    def _blame(self, rank: int, failure: Failed) -> RankError:
        """A death breaks the others' collectives, and their errors may get here first."""
        deadline = time.monotonic() + _GRACE_SECONDS * (len(self.peers) > 1)
        while time.monotonic() < deadline:
            for other in set(range(len(self.peers))) - {rank}:  # which may abort now, as well
                self._receive(other)
            time.sleep(0.02)
        if failure.traceback:
            log.error("The error of %s:\n%s", self._names[rank], failure.traceback.rstrip())
        refusal = None if failure.traceback else failure.reason
        return RankError(f"{self._names[rank]} failed with {failure.reason}", refusal)
