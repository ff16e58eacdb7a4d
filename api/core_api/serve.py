"""`core serve`: claim the port, start the engine, and answer until told to stop."""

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


def run(settings: ServeSettings, registry: Registry) -> int:
    began = time.monotonic()
    signal.signal(signal.SIGTERM, _exit)
    _keep_torch_out()
    with _bind(settings.host, settings.port) as listener:
        llm = AsyncLLM(**settings.model_dump(include=set(EngineSettings.model_fields)))
        try:
            import uvloop

            from core_api.server import Server

            names = settings.served_model_name or [llm.model_name]
            server = Server(llm, names)
            url = _listen(listener, server.config.backlog)
            gc.freeze()
            log.info("Serving %s at %s, ready in %.1f s", names[0], url, time.monotonic() - began)
            uvloop.run(server.answer(listener))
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


def _listen(listener: socket.socket, backlog: int) -> str:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(backlog)
    except OSError as error:  # another server took the port while this one was loading
        raise _cannot_listen(host, port, error) from None
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def _cannot_listen(host: str, port: int, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", error)
    return StartupError(f"Cannot listen on {host}:{port}: {reason}. Change --host or --port.")
