"""The interface that every launcher implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from core.engine.messages import FromEngine
from core.ipc.channels import Channel
from core.parallel.layout import Place

LOOPBACK = "127.0.0.1"
RANK_MODULE = "core.engine.rank_process"


@dataclass(frozen=True)
class RankHandle:
    """The front end's handle on one rank's process."""

    channel: Channel[FromEngine]
    place: Place
    address: str
    kill: Callable[[], None]
    """Does not wait, so that every rank of a replica can be killed before any is waited for."""
    wait_for_exit: Callable[[], str]
    """Waits for the process to exit, and describes how it did, as in "was killed by SIGSEGV"."""


class Launcher(ABC):
    """Starts rank processes, on this host or on others."""

    can_restart = True
    """False if another program restarts the whole job."""

    @abstractmethod
    def launch(self, ranks: range, check: Callable[[], None]) -> list[RankHandle]:
        """Start these global ranks. Call it on a thread that outlives them.

        While it waits it calls `check`, which raises to cancel the launch.
        """

    def close(self) -> None:  # noqa: B027
        """Release the launcher's resources, after every rank has been killed."""
