"""A rank's process. A leader runs a scheduler; a follower runs the steps that its leader sends."""

import contextlib
import gc
import queue
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from core import log
from core.engine.add_message import Add
from core.engine.commands import Call, run_command
from core.engine.messages import (
    Abort,
    EngineOutputs,
    Failed,
    Heartbeat,
    Hello,
    Ready,
    Start,
    StoreAddress,
    ToEngine,
)
from core.engine.weight_files import stamp_weights
from core.errors import CoreError, summarize
from core.ipc import heartbeat
from core.ipc.channels import Channel
from core.ipc.process import connect_to_parent
from core.parallel.layout import ParallelLayout
from core.plugins import Registry
from core.settings import EngineSettings

if TYPE_CHECKING:
    from core.engine.connector_link import ConnectorJob
    from core.engine.engine import Engine
    from core.engine.start import Worker

HEARTBEAT_SECONDS = 0.5


def serve(channel: Channel[ToEngine]) -> None:
    """Start a rank as its supervisor says, and then run steps until the process is killed."""
    _in_background(channel, lambda: _send_heartbeat(channel))
    # torch loads now, while the front end is busy with the config and the tokenizer.
    from core.engine.agreement import describe_device
    from core.engine.connector_link import ConnectorJob
    from core.engine.rendezvous import Rendezvous, open_store
    from core.engine.start import start_worker
    from core.worker.messages import ToWorker

    start = channel.receive()
    assert isinstance(start, Start)
    settings = EngineSettings.model_validate_json(start.settings)
    channel.set_deadline(2 * settings.step_timeout)  # so that a rank that is cut off exits
    registry = Registry.discover(settings)
    channel.send(Hello(registry.inventory()))
    layout, store = ParallelLayout.of(settings), None
    quiet = start.quiet and settings.log_level != "debug"
    log.configure("error" if quiet else settings.log_level, settings.log_format)
    if layout.size > 1 and start.rank == 0:
        store = open_store(start.address)
        channel.send(StoreAddress(start.address, store.port))
    elif layout.size > 1:
        where = channel.receive()
        assert isinstance(where, StoreAddress)
        store = open_store(where.address, where.port)

    rendezvous = Rendezvous(layout, start.rank, store, start.address, start.secret)
    weights = stamp_weights(start.source, start.weights)
    worker = start_worker(settings, start.source, registry, rendezvous, start.place)
    stamp_weights(start.source, weights)  # in case they changed while they were loading
    groups = worker.meta_model.planned.context.groups
    if groups.leads:
        loop = partial(_lead, channel, worker.make_engine())
    else:
        leader = rendezvous.connect_to_leader(ToWorker | Call | ConnectorJob)
        reports = groups.stages.size > 1 and start.rank == layout.size - 1
        loop = partial(_follow, channel, leader, worker, worker.connectors.follow(), reports)
    gc.freeze()  # or every full collection walks all of torch, in the middle of a step
    channel.send(Heartbeat(heartbeat.read()))
    page_size = worker.meta_model.platform.settings.block_size
    ready = Ready(
        max_model_len=worker.cache.max_len,
        max_num_seqs=worker.cache.max_seqs,
        pages=worker.cache.tokens(page_size) // page_size,
        device=describe_device(worker.meta_model.platform),
        kernels=worker.kernels,
        kernel_fallbacks=worker.kernel_fallbacks,
        report=worker.report,
        image_refusal=worker.meta_model.planned.image_refusal,
        pages_by_group={str(group): pages for group, pages in worker.cache.groups},
        weights=weights,
    )
    channel.send(ready)
    loop()


def _lead(channel: Channel[ToEngine], engine: "Engine") -> NoReturn:
    """The engine's busy loop: take every waiting message, and then run one step."""
    inbox: queue.SimpleQueue[ToEngine | None] = queue.SimpleQueue()
    if engine.connectors:
        engine.connectors.on_wake = partial(inbox.put, None)
    _in_background(channel, lambda: inbox.put(channel.receive()))
    reported = engine.scheduler.stats
    while True:
        if not engine.busy or not inbox.empty():
            match inbox.get():
                case Add() as added:
                    engine.add(added.unpack())
                case Abort(ids):
                    engine.abort(ids)
                case Call() as call:
                    command = call.unpack()
                    outputs = engine.finish_steps(command.waits_for_loads)
                    channel.send(EngineOutputs(outputs, reported := engine.scheduler.stats))
                    channel.send(engine.call(command))
        if inbox.empty():
            outputs = engine.step() if engine.busy else []
            if (stats := engine.scheduler.stats) != reported or outputs:
                channel.send(EngineOutputs(outputs, reported := stats))


def _follow(
    channel: Channel[ToEngine],
    leader: Channel[Any],
    worker: "Worker",
    run_job: Callable[["ConnectorJob"], None],
    reports: bool,
) -> NoReturn:
    """Run the leader's steps, commands and jobs. The last stage `reports` outputs to it."""
    from core.engine.connector_link import ConnectorJob

    launched: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def finish() -> None:
        wait = launched.get()
        output = wait()
        if reports:
            leader.send(output)

    _in_background(channel, finish)
    while True:
        if isinstance(message := leader.receive(), Call):
            channel.send(run_command(worker, message.unpack()))
        elif isinstance(message, ConnectorJob):
            run_job(message)
        else:
            launched.put(worker.model_runner.submit(message, leader.receive))


def _send_heartbeat(channel: Channel[ToEngine]) -> None:
    channel.send(Heartbeat(heartbeat.read()))
    time.sleep(HEARTBEAT_SECONDS)


def _in_background(channel: Channel[ToEngine], task: Callable[[], None]) -> None:
    def repeat(_: object) -> None:
        while True:
            task()

    threading.Thread(target=run, args=(channel, repeat), daemon=True).start()


def run(channel: Channel[ToEngine], work: Callable[[Channel[ToEngine]], None] = serve) -> None:
    """Do the work. After a failure, report it and wait to be killed: exiting would make the other
    ranks fail too, and their errors could hide the first."""
    try:
        work(channel)
    except Exception as error:
        details = "" if isinstance(error, CoreError) else traceback.format_exc()
        with contextlib.suppress(EOFError):
            channel.send(Failed(summarize(error), details))
        threading.Event().wait()


if __name__ == "__main__":
    run(connect_to_parent(ToEngine))
