"""torchrun's processes as one model. The first is the front end, with its rank in a child."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable

from core.engine.messages import FromEngine
from core.errors import StartupError
from core.frontend.supervision.launchers.base import LOOPBACK, Launcher, Peer
from core.frontend.supervision.launchers.local import child_peer
from core.ipc.channels import Listener
from core.ipc.process import Child
from core.parallel.layout import Place

HERALD = "core.frontend.supervision.launchers.torchrun_rank"


def detected() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def number(name: str) -> int:
    return int(os.environ[name])


def own_place() -> Place:
    return Place(number("LOCAL_RANK"), number("LOCAL_WORLD_SIZE"))


def _own_address() -> str:
    """The one by which this host reaches torchrun's store. No packet is sent."""
    if number("WORLD_SIZE") == number("LOCAL_WORLD_SIZE"):
        return LOOPBACK
    master = (os.environ["MASTER_ADDR"], number("MASTER_PORT"))
    family, kind, _, _, target = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        address = probe.getsockname()[0]
    if address.startswith("127.") or address == "::1":
        raise StartupError(
            f"On this host, --master-addr {master[0]} means loopback, which the other hosts cannot "
            "reach. Give torchrun this host's IP address."
        )
    return address


class TorchrunLauncher(Launcher):
    restarts = False

    def __init__(self, world: int, timeout: float) -> None:
        if not detected() or number("WORLD_SIZE") != world:
            raise StartupError(
                f"Start this with `torchrun --nproc-per-node {world} -m core serve`."
            )
        self._world, self._timeout, self._address = world, timeout, _own_address()
        self._peers: dict[int, Peer] = {}
        self._gathering = threading.Lock()

    def launch(self, ranks: range, check: Callable[[], None]) -> list[Peer]:
        first = [child_peer(own_place(), self._address)] if 0 in ranks else []
        with self._gathering:
            if len(self._peers) < self._world - 1:
                self._gather(check)
        return first + [self._peers[rank] for rank in ranks if rank]

    def _gather(self, check: Callable[[], None]) -> None:
        secret, deadline = secrets.token_hex(16), time.monotonic() + self._timeout
        herald = Child[None](HERALD, None)  # since this process has no torch to reach the store
        try:
            with Listener(self._address, secret) as listener:
                herald.channel.send((self._address, listener.port, secret))
                while missing := sorted(set(range(1, self._world)) - self._peers.keys()):
                    check()
                    if time.monotonic() > deadline:
                        raise StartupError(
                            f"torchrun's ranks {missing} did not reach {self._address} within "
                            "--load-timeout. Check --master-addr and the firewall."
                        )
                    try:
                        greeting, channel = listener.accept(FromEngine, timeout=0.2)
                    except TimeoutError:
                        continue
                    address = channel.socket.getpeername()[0]
                    peer = Peer(channel, greeting.place, address, channel.close, lambda: "has gone")
                    self._peers[greeting.rank] = peer
        finally:
            herald.stop()
