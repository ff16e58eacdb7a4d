"""The engine as a child process."""

import contextlib
import gc
import logging
import queue
import threading

from core import log
from core.engine.messages import Abort, Add, Failed, Ready, Start, ToEngine, Updates
from core.errors import CoreError, summarize
from core.plugins import Registry
from core.process import Channel, connect_to_parent
from core.settings import EngineSettings


def serve(channel: Channel[ToEngine]) -> None:
    # torch loads now, while the front end is busy with the config and the tokenizer.
    from core.engine.start import start_engine

    start = channel.receive()
    assert isinstance(start, Start)
    settings = EngineSettings.model_validate_json(start.settings)
    log.configure(settings.log_level)
    engine = start_engine(settings, start.source, Registry.discover())
    gc.freeze()  # or every full collection walks all of torch, in the middle of a step
    channel.send(Ready(engine.max_model_len))

    # A thread keeps reading, so that the front end never blocks on a long step.
    inbox: queue.SimpleQueue[ToEngine | Exception] = queue.SimpleQueue()
    threading.Thread(target=_forward, args=(channel, inbox), daemon=True).start()
    while True:
        while not (engine.scheduler.busy and inbox.empty()):
            match inbox.get():
                case Add(requests):
                    for request in requests:
                        engine.scheduler.add(request)
                case Abort(ids):
                    for request_id in ids:
                        engine.scheduler.abort(request_id)
                case Exception() as error:
                    raise error
        if updates := engine.step():
            channel.send(Updates(updates))


def _forward(channel: Channel[ToEngine], inbox: queue.SimpleQueue[ToEngine | Exception]) -> None:
    try:
        while True:
            inbox.put(channel.receive())
    except Exception as error:
        inbox.put(error)


def main() -> None:
    channel = connect_to_parent(ToEngine)
    with contextlib.suppress(EOFError):
        try:
            serve(channel)
        except EOFError:
            raise
        except Exception as error:
            if not isinstance(error, CoreError):
                logging.getLogger("core.engine").exception("The engine failed")
            channel.send(Failed(summarize(error)))


if __name__ == "__main__":
    main()
