"""The HTTP server's life: it ends on a signal, or when the engine does."""

import asyncio
import logging
import socket
import ssl
import time
from types import FrameType

import uvicorn

from core_api.app import create_app
from core_api.metrics import log_throughput
from core_api.service import Service
from core_api.settings import ServeSettings

log = logging.getLogger("core.api")

_FLUSH_SECONDS = 3  # for a client that has stopped reading
_IDLE_SECONDS = 75  # more than clients and load balancers keep a connection, so they close first


class Server(uvicorn.Server):
    def __init__(
        self, service: Service, settings: ServeSettings, tls: ssl.SSLContext | None
    ) -> None:
        config = uvicorn.Config(
            create_app(service, settings),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._service, self._settings = service, settings
        self._signals = 0

    async def answer(self, listener: socket.socket) -> None:
        """Raises EngineDeadError, with its cause, if that is why serving ended."""
        watcher = asyncio.create_task(self._service.llm.watch())
        watcher.add_done_callback(lambda _: setattr(self, "should_exit", True))
        chores = [watcher, asyncio.create_task(self._drain_when_told())]
        if not self._settings.disable_log_stats:
            chores.append(asyncio.create_task(log_throughput(self._service)))
        await self.serve([listener])
        if watcher.done() and (death := watcher.exception()) and not self._signals:
            raise death
        for chore in chores:
            chore.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals += 1
        self._service.draining = True

    async def _drain_when_told(self) -> None:
        """The port stays open meanwhile, for probes and metrics. Requests that outlast the deadline
        get a proper error, where uvicorn would cut them."""
        service, seconds = self._service, self._settings.shutdown_timeout
        while not service.draining:
            await asyncio.sleep(0.1)
        deadline = time.monotonic() + seconds
        if count := len(self.server_state.tasks):
            log.info("Giving %d requests %g s to end. Ctrl-C ends them now.", count, seconds)
        while self.server_state.tasks and time.monotonic() < deadline and self._signals < 2:
            await asyncio.sleep(0.05)
        service.llm.close()
