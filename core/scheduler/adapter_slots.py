"""Gives LoRA adapters their slots on the device."""

from collections import Counter
from typing import NamedTuple

from core.scheduler.request import Request, Status


class _Claim(NamedTuple):
    """A waiting request's claim to the slot of another adapter, once that is idle."""

    request: Request
    digest: str
    last_id: int
    """The newest request when the claim was made."""


class AdapterSlots:
    """Decides which adapters are in the slots, and so which requests can be admitted.

    A request whose adapter finds no slot waits, and others overtake it. So that it cannot starve,
    it claims the least busy slot, whose adapter then admits only the requests that it already had.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, int] = {}  # by digest, the least recently admitted first
        self._users = Counter[str]()  # by digest: the requests that hold a row
        self._unfinished, self._running = Counter[str](), Counter[str]()  # by the adapter's name
        self._claim: _Claim | None = None
        self._last_id = 0

    def names(self) -> tuple[list[str], list[str]]:
        """The names of the adapters that have running requests, and that have waiting ones."""
        if not self._unfinished:
            return [], []
        return sorted(self._running), sorted(self._unfinished - self._running)

    def add(self, request: Request) -> None:
        if request.adapter:
            self._unfinished[request.adapter.name] += 1
            self._last_id = max(self._last_id, request.id)

    def finish(self, request: Request) -> None:
        if request.adapter:
            _decrement(self._unfinished, request.adapter.name)

    def admits(self, request: Request) -> bool:
        """Whether a waiting request may have a slot now. If there is none, it may claim one."""
        if not request.adapter:
            return True
        digest, claim = request.adapter.digest, self._claim
        if claim and claim.request.status is not Status.WAITING:
            claim = self._claim = None
        if digest in self._users:
            if not (claim and claim.digest == digest and claim.request < request):
                return True
            return request.id <= claim.last_id and request.priority == claim.request.priority
        if len(self._users) < self._count:
            return True
        if not claim or request < claim.request or claim.digest not in self._users:
            self._claim = _Claim(request, self._users.most_common()[-1][0], self._last_id)
        return False

    def take(self, request: Request) -> tuple[int, str] | None:
        """Return an admitted request's slot, and the digest of the adapter that belongs in it."""
        if not request.adapter:
            return None
        name, digest = request.adapter.name, request.adapter.digest
        if digest in self._slots:
            slot = self._slots.pop(digest)
        elif (slot := len(self._slots)) == self._count:
            slot = self._slots.pop(next(each for each in self._slots if each not in self._users))
        self._slots[digest] = slot
        self._users[digest] += 1
        self._running[name] += 1
        return slot, digest

    def release(self, request: Request) -> None:
        if request.adapter:
            _decrement(self._users, request.adapter.digest)
            _decrement(self._running, request.adapter.name)


def _decrement(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
