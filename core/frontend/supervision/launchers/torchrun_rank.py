"""How torchrun's other processes find the front end and become its ranks.

Run as a program, it leaves the front end's contact in torchrun's store.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import msgspec

from core.engine.messages import ToEngine
from core.errors import StartupError
from core.frontend.supervision.launchers.torchrun import number, own_place
from core.ipc.channels import dial
from core.ipc.process import bind_to, connect_to_parent
from core.parallel.layout import ParallelLayout
from core.settings import EngineSettings

S = TypeVar("S", bound=EngineSettings)
Contact = tuple[str, int, str]
_KEY = "core front end"


def adopt(settings: S) -> S:
    """In the first process, the settings to serve with. In the others, this never returns."""
    world, changes = number("WORLD_SIZE"), dict[str, Any](distributed_executor_backend="torchrun")
    if settings.distributed_executor_backend not in (None, "torchrun"):
        raise StartupError(
            "torchrun has started the ranks already. Drop --distributed-executor-backend."
        )
    if "tensor_parallel_size" not in settings.model_fields_set:
        changes["tensor_parallel_size"] = max(1, world // ParallelLayout.of(settings).world)
    settings = settings.model_copy(update=changes)
    if (wanted := ParallelLayout.of(settings).world) != world:
        raise StartupError(
            f"torchrun started {world} processes, but -tp, -pp and -dp multiply to {wanted}. "
            "Make them equal, or leave -tp out."
        )
    if number("RANK"):
        _serve_as_rank(settings.load_timeout)
    return settings


def _store(timeout: float) -> Any:
    """torchrun's own."""
    from torch import distributed

    where = (os.environ["MASTER_ADDR"], number("MASTER_PORT"))
    hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not number("RANK")
    return distributed.TCPStore(*where, None, hosts, timedelta(seconds=timeout), False)  # type: ignore[attr-defined]


def _serve_as_rank(timeout: float) -> NoReturn:
    from core.engine import rank_process

    store, deadline, contact = _store(timeout), time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        # After a restart of the job, the store still holds the contact of the front end before.
        if store.check([_KEY]):
            contact = msgspec.json.decode(store.get(_KEY), type=Contact)
            with suppress(OSError):
                connection = dial(*contact, number("RANK"), own_place())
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
    rank_process.run(bind_to(connection, ToEngine, status=int(number("GROUP_RANK") > 0)))
    raise SystemExit(1)


if __name__ == "__main__":
    parent = connect_to_parent(Contact)
    torchruns = _store(300)
    torchruns.set(_KEY, msgspec.json.encode(parent.receive()))
    threading.Event().wait()
