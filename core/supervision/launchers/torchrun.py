"""torchrun's processes as one model. The first is the front end, with its rank in a child."""

import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import msgspec

from core.channels import Listener, dial
from core.engine.messages import FromEngine, ToEngine
from core.errors import StartupError
from core.parallel.layout import Layout, Place
from core.process import Child, bind_to, connect_to_parent
from core.settings import EngineSettings
from core.supervision.launchers.base import LOOPBACK, Launcher, Peer
from core.supervision.launchers.local import child_peer

S = TypeVar("S", bound=EngineSettings)
Contact = tuple[str, int, str]
_KEY = "core front end"


def detected() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _number(name: str) -> int:
    return int(os.environ[name])


def _place() -> Place:
    return Place(_number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE"))


def adopt(settings: S) -> S:
    """In the first process, the settings to serve with. In the others, this never returns."""
    world, changes = _number("WORLD_SIZE"), dict[str, Any](distributed_executor_backend="torchrun")
    if settings.distributed_executor_backend not in (None, "torchrun"):
        raise StartupError(
            "torchrun has started the ranks already. Drop --distributed-executor-backend."
        )
    if "tensor_parallel_size" not in settings.model_fields_set:
        changes["tensor_parallel_size"] = max(1, world // Layout.of(settings).world)
    settings = settings.model_copy(update=changes)
    if (wanted := Layout.of(settings).world) != world:
        raise StartupError(
            f"torchrun started {world} processes, but -tp, -pp and -dp multiply to {wanted}. "
            "Make them equal, or leave -tp out."
        )
    if _number("RANK"):
        _serve_as_rank(settings.load_timeout)
    return settings


def _store(timeout: float) -> Any:
    """torchrun's own."""
    from torch import distributed

    where = (os.environ["MASTER_ADDR"], _number("MASTER_PORT"))
    hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not _number("RANK")
    return distributed.TCPStore(*where, None, hosts, timedelta(seconds=timeout), False)  # type: ignore[attr-defined]


def _serve_as_rank(timeout: float) -> NoReturn:
    from core.engine import worker

    store, deadline, contact = _store(timeout), time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        # After a restart of the job, the store still holds the contact of the front end before.
        if store.check([_KEY]):
            contact = msgspec.json.decode(store.get(_KEY), type=Contact)
            with suppress(OSError):
                connection = dial(*contact, _number("RANK"), _place())
                break
        time.sleep(0.2)
    else:
        raise StartupError(
            f"Cannot reach the first process{f' at {contact[0]}' if contact else ''}. Give "
            "torchrun's --master-addr as an IP address that every host can reach."
        )
    for each in (signal.SIGTERM, signal.SIGINT):  # the front end drains, and then hangs up
        signal.signal(each, signal.SIG_IGN)
    # The front end's status speaks for its own host. Another's must not think the job done.
    worker.run(bind_to(connection, ToEngine, status=int(_number("GROUP_RANK") > 0)))
    raise SystemExit(1)


def _own_address() -> str:
    """The one by which this host reaches torchrun's store. No packet is sent."""
    if _number("WORLD_SIZE") == _number("LOCAL_WORLD_SIZE"):
        return LOOPBACK
    master = (os.environ["MASTER_ADDR"], _number("MASTER_PORT"))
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
        if not detected() or _number("WORLD_SIZE") != world:
            raise StartupError(
                f"Start this with `torchrun --nproc-per-node {world} -m core serve`."
            )
        self._world, self._timeout, self._address = world, timeout, _own_address()
        self._peers: dict[int, Peer] = {}
        self._gathering = threading.Lock()

    def launch(self, ranks: range, check: Callable[[], None]) -> list[Peer]:
        first = [child_peer(_place(), self._address)] if 0 in ranks else []
        with self._gathering:
            if len(self._peers) < self._world - 1:
                self._gather(check)
        return first + [self._peers[rank] for rank in ranks if rank]

    def _gather(self, check: Callable[[], None]) -> None:
        secret, deadline = secrets.token_hex(16), time.monotonic() + self._timeout
        herald = Child[None](__name__, None)  # since this process has no torch to reach the store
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


if __name__ == "__main__":
    parent = connect_to_parent(Contact)
    torchruns = _store(300)
    torchruns.set(_KEY, msgspec.json.encode(parent.receive()))
    threading.Event().wait()
