"""The `mp` backend."""

from collections.abc import Callable

from core.engine.messages import FromEngine
from core.errors import StartupError
from core.frontend.supervision.launchers.base import LOOPBACK, RANK_MODULE, Launcher, RankHandle
from core.ipc.process import Child, describe_exit
from core.parallel.layout import Place


def spawn_rank(place: Place, address: str = LOOPBACK) -> RankHandle:
    child = Child[FromEngine](RANK_MODULE, FromEngine)
    return RankHandle(
        child.channel, place, address, child.kill, lambda: describe_exit(child.exit_status())
    )


class LocalLauncher(Launcher):
    """Starts each rank as a child of this process."""

    def __init__(self, world: int) -> None:
        self._world = world

    def launch(self, ranks: range, check: Callable[[], None]) -> list[RankHandle]:
        handles = []
        try:
            for rank in ranks:
                handles.append(spawn_rank(Place(rank, self._world)))
        except OSError as error:
            for handle in handles:
                handle.kill()
                handle.wait_for_exit()
                handle.channel.close()
            raise StartupError(
                f"Cannot start a rank: {error.strerror}. Check `ulimit -a` and the free memory."
            ) from None
        return handles
