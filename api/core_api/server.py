"""Runs the app under uvicorn, and shuts it down gracefully."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from core_api.app import create_app
from core_api.connections import (
    KEEP_ALIVE_SECONDS,
    SPARE_CONNECTIONS,
    Acceptor,
    Connection,
    max_connections,
)
from core_api.metrics import log_throughput
from core_api.service import Service
from core_api.settings import ServeSettings

if TYPE_CHECKING:
    from core_api.tracing import Tracer

log = logging.getLogger("core.api")

_FLUSH_SECONDS = 3  # how long shutdown waits for a client that has stopped reading
_REPEAT_SECONDS = 1  # a SIGTERM may arrive twice, as from both systemd and torchrun


class Server(uvicorn.Server):
    """A uvicorn server that drains its requests on a signal, and exits when the engine stops."""

    def __init__(
        self,
        service: Service,
        settings: ServeSettings,
        tls: ssl.SSLContext | None,
        tracer: "Tracer | None",
    ) -> None:
        limit = max_connections()
        config = uvicorn.Config(
            create_app(service, settings, limit - SPARE_CONNECTIONS, tracer),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)
        self._service, self._settings = service, settings
        self._signals, self._signalled_at = 0, 0.0
        self._acceptor = Acceptor(
            lambda: Connection(config, self.server_state, {}),
            tls,
            limit,
            settings.request_read_timeout,
        )

    async def serve_until_stopped(self, listener: socket.socket) -> None:
        """Raises EngineDeadError if it was an engine failure that ended serving."""
        watcher = asyncio.create_task(self._service.llm.watch())
        watcher.add_done_callback(lambda _: setattr(self, "should_exit", True))
        jobs = [self._acceptor.accept(listener), self._acceptor.close_idle()]
        tasks = [watcher, asyncio.create_task(self._drain_on_signal())]
        tasks += map(asyncio.create_task, jobs)
        if not self._settings.disable_log_stats:
            tasks.append(asyncio.create_task(log_throughput(self._service)))
        await self.serve(sockets=[])  # the acceptor brings it connections
        if watcher.done() and (error := watcher.exception()) and not self._signals:
            raise error
        for task in tasks:
            task.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and time.monotonic() - self._signalled_at < _REPEAT_SECONDS:
            return
        self._signals, self._signalled_at = self._signals + 1, time.monotonic()
        self._service.draining = True

    async def _drain_on_signal(self) -> None:
        """Wait for a signal, then for the open requests, and then close the engine.

        The port stays open meanwhile, for probes and metrics. Requests that outlast the deadline
        get a proper error, whereas uvicorn would just cut their connections.
        """
        service, seconds = self._service, self._settings.shutdown_timeout
        while not service.draining:
            await asyncio.sleep(0.1)
        deadline = time.monotonic() + seconds
        if count := len(self.server_state.tasks):
            log.info("Giving %d requests %g s to end. Ctrl-C ends them now.", count, seconds)
        while self.server_state.tasks and time.monotonic() < deadline and self._signals < 2:
            await asyncio.sleep(0.05)
        service.llm.close()
