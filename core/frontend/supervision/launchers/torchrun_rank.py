"""The `torchrun` backend, as the other processes see it: they find the front end and become ranks.

Run as a program, this module publishes the front end's address in torchrun's store.
"""

import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import msgspec

from core.engine.messages import ToEngine
from core.errors import StartupError
from core.frontend.supervision.launchers.torchrun import env_int, own_place
from core.ipc.channels import dial
from core.ipc.process import bind_to, connect_to_parent
from core.parallel.layout import ParallelLayout
from core.settings import EngineSettings

S = TypeVar("S", bound=EngineSettings)
Contact = tuple[str, int, str]
_KEY = "core front end"


def adopt(settings: S) -> S:
    """In the first process, return the settings to serve with. In the others, never return."""
    world, changes = env_int("WORLD_SIZE"), dict[str, Any](distributed_executor_backend="torchrun")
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
    if env_int("RANK"):
        _serve_as_rank(settings.load_timeout)
    return settings


def _store(timeout: float) -> Any:
    """Connect to torchrun's own store."""
    from torch import distributed

    where = (os.environ["MASTER_ADDR"], env_int("MASTER_PORT"))
    is_server = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not env_int("RANK")
    return distributed.TCPStore(*where, None, is_server, timedelta(seconds=timeout), False)  # type: ignore[attr-defined]


def _serve_as_rank(timeout: float) -> NoReturn:
    from core.engine import rank_process

    store, deadline, contact = _store(timeout), time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        # After torchrun restarts the job, the store may still hold the old front end's address.
        if store.check([_KEY]):
            contact = msgspec.json.decode(store.get(_KEY), type=Contact)
            with suppress(OSError):
                connection = dial(*contact, env_int("RANK"), own_place())
                break
        time.sleep(0.2)
    else:
        raise StartupError(
            f"Cannot reach the first process{f' at {contact[0]}' if contact else ''}. Give "
            "torchrun's --master-addr as an IP address that every host can reach."
        )
    # On the first host, the front end's exit status tells torchrun whether the job failed. On the
    # others, ranks exit with 1 when it goes, so that torchrun does not take the job for finished.
    rank_process.run(bind_to(connection, ToEngine, status=int(env_int("GROUP_RANK") > 0)))
    raise SystemExit(1)


if __name__ == "__main__":
    parent = connect_to_parent(Contact)
    store = _store(300)
    store.set(_KEY, msgspec.json.encode(parent.receive()))
    threading.Event().wait()
