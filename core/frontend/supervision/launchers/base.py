from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from core.engine.messages import FromEngine
from core.ipc.channels import Channel
from core.parallel.layout import Place

LOOPBACK = "127.0.0.1"
WORKER = "core.engine.rank_process"


@dataclass(frozen=True)
class Peer:
    channel: Channel[FromEngine]
    place: Place
    address: str
    kill: Callable[[], None]
    """Begins to, so that all of a replica can be killed before any is waited for."""
    fate: Callable[[], str]
    """Waits for it to end, and says how it did, as in "was killed by SIGSEGV"."""


class Launcher(ABC):
    restarts = True
    """False if another program restarts the whole job."""

    @abstractmethod
    def launch(self, ranks: range, check: Callable[[], None]) -> list[Peer]:
        """On a thread that outlives the ranks. While waiting it calls `check`, which may raise."""

    def close(self) -> None:  # noqa: B027
        """After every rank has been killed."""
