"""`mp`: children of this process."""

from collections.abc import Callable

from core.engine.messages import FromEngine
from core.frontend.supervision.launchers.base import LOOPBACK, WORKER, Launcher, Peer
from core.ipc.process import Child, describe_exit
from core.parallel.layout import Place


def child_peer(place: Place, address: str = LOOPBACK) -> Peer:
    child = Child[FromEngine](WORKER, FromEngine)
    return Peer(
        child.channel, place, address, child.kill, lambda: describe_exit(child.exit_status())
    )


class LocalLauncher(Launcher):
    def __init__(self, world: int) -> None:
        self._world = world

    def launch(self, ranks: range, check: Callable[[], None]) -> list[Peer]:
        return [child_peer(Place(rank, self._world)) for rank in ranks]
