"""The `torchrun` backend, as the first of torchrun's processes sees it."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable

from core.engine.messages import FromEngine
from core.errors import StartupError
from core.frontend.supervision.launchers.base import LOOPBACK, Launcher, RankHandle
from core.frontend.supervision.launchers.local import spawn_rank
from core.ipc.channels import Listener
from core.ipc.process import Child
from core.parallel.layout import Place

_PUBLISHER_MODULE = "core.frontend.supervision.launchers.torchrun_rank"


def detected() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def env_int(name: str) -> int:
    return int(os.environ[name])


def own_place() -> Place:
    return Place(env_int("LOCAL_RANK"), env_int("LOCAL_WORLD_SIZE"))


def _own_address() -> str:
    """Return the address from which this host reaches torchrun's store. No packet is sent."""
    if env_int("WORLD_SIZE") == env_int("LOCAL_WORLD_SIZE"):
        return LOOPBACK
    master = (os.environ["MASTER_ADDR"], env_int("MASTER_PORT"))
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
    """Uses the processes that torchrun started as the ranks of one model.

    The first process is the front end, and runs rank 0 as its child. The others connect to it.
    """

    can_restart = False

    def __init__(self, world: int, timeout: float) -> None:
        if not detected() or env_int("WORLD_SIZE") != world:
            raise StartupError(
                f"Start this with `torchrun --nproc-per-node {world} -m core serve`."
            )
        self._world, self._timeout, self._address = world, timeout, _own_address()
        self._handles: dict[int, RankHandle] = {}
        self._connecting = threading.Lock()

    def launch(self, ranks: range, check: Callable[[], None]) -> list[RankHandle]:
        first = [spawn_rank(own_place(), self._address)] if 0 in ranks else []
        with self._connecting:
            if len(self._handles) < self._world - 1:
                self._accept_ranks(check)
        return first + [self._handles[rank] for rank in ranks if rank]

    def _accept_ranks(self, check: Callable[[], None]) -> None:
        secret, deadline = secrets.token_hex(16), time.monotonic() + self._timeout
        # This process does not import torch, so a child writes our address to torchrun's store.
        publisher = Child[None](_PUBLISHER_MODULE, None)
        try:
            with Listener(self._address, secret) as listener:
                publisher.channel.send((self._address, listener.port, secret))
                while missing := sorted(set(range(1, self._world)) - self._handles.keys()):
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
                    handle = RankHandle(
                        channel, greeting.place, address, channel.close, lambda: "has gone"
                    )
                    self._handles[greeting.rank] = handle
        finally:
            publisher.stop()
