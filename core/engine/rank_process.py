"""A rank's process. A leader runs a scheduler; a follower runs what its leader plans."""

import contextlib
import gc
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from core import log
from core.engine.messages import (
    Abort,
    Add,
    EngineOutputs,
    Failed,
    Heartbeat,
    Hello,
    Ready,
    Start,
    StoreAddress,
    ToEngine,
)
from core.errors import CoreError, summarize
from core.ipc import heartbeat
from core.ipc.channels import Channel
from core.ipc.process import connect_to_parent
from core.parallel.layout import ParallelLayout
from core.plugins import Registry
from core.settings import EngineSettings

if TYPE_CHECKING:
    from core.engine.engine import Engine
    from core.worker.model_runner import ModelRunner

BEAT_SECONDS = 0.5


def serve(channel: Channel[ToEngine]) -> None:
    _in_background(channel, lambda: _beat(channel))
    # torch loads now, while the front end is busy with the config and the tokenizer.
    from core.engine.agreement import describe_device
    from core.engine.rendezvous import Rendezvous, open_store
    from core.engine.start import start_rank
    from core.worker.messages import WorkerInput

    start = channel.receive()
    assert isinstance(start, Start)
    settings = EngineSettings.model_validate_json(start.settings)
    registry = Registry.discover(settings)
    channel.send(Hello(registry.inventory()))
    layout, store = ParallelLayout.of(settings), None
    quiet = start.quiet and settings.log_level != "debug"
    log.configure("error" if quiet else settings.log_level)
    if layout.size > 1 and start.rank == 0:
        store = open_store(start.address)
        channel.send(StoreAddress(start.address, store.port))
    elif layout.size > 1:
        where = channel.receive()
        assert isinstance(where, StoreAddress)
        store = open_store(where.address, where.port)

    rendezvous = Rendezvous(layout, start.rank, store, start.address, start.secret)
    rank = start_rank(settings, start.source, registry, rendezvous, start.place)
    groups = rank.meta_model.planned.context.groups
    engine, leader = (rank.lead(), None) if groups.leads else (None, rendezvous.leader(WorkerInput))
    gc.freeze()  # or every full collection walks all of torch, in the middle of a step
    channel.send(Heartbeat(heartbeat.read()))
    device = describe_device(rank.meta_model.platform)
    sizes = (rank.max_len, rank.meta_model.max_seqs, rank.pages)
    channel.send(Ready(*sizes, device, rank.kernels, rank.kernel_fallbacks))
    if engine:
        _lead(channel, engine)
    elif leader:
        reports = groups.stages.size > 1 and start.rank == layout.size - 1
        _follow(channel, leader, rank.executor, reports)


def _lead(channel: Channel[ToEngine], engine: "Engine") -> NoReturn:
    inbox: queue.SimpleQueue[ToEngine] = queue.SimpleQueue()
    _in_background(channel, lambda: inbox.put(channel.receive()))
    reported = engine.scheduler.load
    while True:
        if not engine.busy or not inbox.empty():
            match inbox.get():
                case Add(requests):
                    engine.add(requests)
                case Abort(ids):
                    engine.abort(ids)
        if inbox.empty():
            updates = engine.step() if engine.busy else []
            if (load := engine.scheduler.load) != reported or updates:
                channel.send(EngineOutputs(updates, reported := load))


def _follow(
    channel: Channel[ToEngine], leader: Channel[Any], executor: "ModelRunner", reports: bool
) -> NoReturn:
    launched: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def finish() -> None:
        outcome = launched.get()()
        if reports:
            leader.send(outcome)

    _in_background(channel, finish)
    while True:
        launched.put(executor.submit(leader.receive()))


def _beat(channel: Channel[ToEngine]) -> None:
    channel.send(Heartbeat(heartbeat.read()))
    time.sleep(BEAT_SECONDS)


def _in_background(channel: Channel[ToEngine], chore: Callable[[], None]) -> None:
    def repeat(_: object) -> None:
        while True:
            chore()

    threading.Thread(target=run, args=(channel, repeat), daemon=True).start()


def run(channel: Channel[ToEngine], work: Callable[[Channel[ToEngine]], None] = serve) -> None:
    """After a failure it reports and waits to be stopped. Exiting would make its peers fail too,
    and their errors could hide the first."""
    try:
        work(channel)
    except Exception as error:
        details = "" if isinstance(error, CoreError) else traceback.format_exc()
        with contextlib.suppress(EOFError):
            channel.send(Failed(summarize(error), details))
        threading.Event().wait()


if __name__ == "__main__":
    run(connect_to_parent(ToEngine))
