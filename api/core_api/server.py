"""The HTTP server's life: it ends on a signal, or when the engine does."""

import asyncio
import logging
import socket
import time
from types import FrameType

import uvicorn

from core import AsyncLLM
from core_api.app import create_app

log = logging.getLogger("core.api")

GRACE_SECONDS = 10


class Server(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, names: list[str]) -> None:
        config = uvicorn.Config(
            create_app(llm, names),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=GRACE_SECONDS + 5,  # for a client that has stopped reading
        )
        config.load()
        super().__init__(config)
        self._llm = llm
        self._signals = 0

    async def answer(self, listener: socket.socket) -> None:
        """Raises EngineDeadError, with its cause, if that is why serving ended."""
        watcher = asyncio.create_task(self._llm.watch())
        watcher.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await self.serve([listener])
        if watcher.done() and (death := watcher.exception()) and not self._signals:
            raise death
        watcher.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals += 1
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._signals and (count := len(self.server_state.tasks)):
            log.info("Giving %d requests %d s to end. Ctrl-C ends them now.", count, GRACE_SECONDS)
        closer = asyncio.create_task(self._close_engine_in_time())
        await super().shutdown(sockets)
        closer.cancel()

    async def _close_engine_in_time(self) -> None:
        """Requests that are still open then get a proper error, where uvicorn would cut them."""
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and self._signals < 2:
            await asyncio.sleep(0.05)
        self._llm.close()
