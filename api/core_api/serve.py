"""`core serve`: claim the port, start the engine, and answer until told to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from typing import NoReturn

from core import AsyncLLM
from core.errors import StartupError
from core.plugins import Registry
from core.settings import EngineSettings
from core_api.settings import ServeSettings

log = logging.getLogger("core.api")

GRACE_SECONDS = 10


def run(settings: ServeSettings, registry: Registry) -> int:
    began = time.monotonic()
    signal.signal(signal.SIGTERM, _exit)
    _keep_torch_out()
    with _bind(settings.host, settings.port) as listener:
        llm = AsyncLLM(**settings.model_dump(include=set(EngineSettings.model_fields)))
        try:
            import uvloop

            uvloop.run(_serve(llm, settings, listener, began))
        finally:
            llm.close()
    return 0


def _exit(*_: object) -> NoReturn:
    raise SystemExit(0)


def _keep_torch_out() -> None:
    """transformers imports torch if it can find it, which costs seconds and hundreds of megabytes.
    This process needs only tokenizers and configs."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port fails at once. Listening begins when ready."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", error)
    return StartupError(f"Cannot listen on {host}:{port}: {reason}. Change --host or --port.")


async def _serve(
    llm: AsyncLLM, settings: ServeSettings, listener: socket.socket, began: float
) -> None:
    import uvicorn

    from core_api.app import create_app

    names = settings.served_model_name or [llm.model_name]
    config = uvicorn.Config(
        create_app(llm, names),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(config.backlog)
    except OSError as error:  # another server took the port while this one was loading
        raise _cannot_listen(host, port, error) from None
    gc.freeze()

    watcher = asyncio.create_task(llm.watch())
    watcher.add_done_callback(lambda _: setattr(server, "should_exit", True))
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    log.info("Serving %s at %s, ready in %.1f s", names[0], url, time.monotonic() - began)
    await server.serve([listener])
    if watcher.done():
        watcher.result()  # raises, with the cause of the engine's death
    watcher.cancel()
