"""The front end's handle on an engine in a child process."""

import asyncio
import contextlib
from collections.abc import Callable

from core.engine.messages import Abort, Add, Failed, FromEngine, Ready, Start, Updates
from core.errors import EngineDeadError, StartupError
from core.loading.source import ModelSource
from core.process import Child, describe_exit
from core.scheduler.messages import Update
from core.settings import EngineSettings


class EngineClient:
    def __init__(
        self, on_updates: Callable[[list[Update]], None], on_death: Callable[[], None]
    ) -> None:
        """The child begins its imports at once. The callbacks run on the event loop."""
        self.failure: str | None = None
        self._on_updates, self._on_death = on_updates, on_death
        self._child = Child[FromEngine]("core.engine.worker", FromEngine)
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, settings: EngineSettings, source: ModelSource) -> int:
        """Block until the engine is ready, and return the longest request that it takes."""
        try:
            self._child.channel.send(Start(settings.model_dump_json(), source))
            reply = self._child.channel.receive()
        except EOFError:
            raise StartupError(f"While starting, {self._exit()}.") from None
        if isinstance(reply, Failed):
            raise StartupError(reply.reason)
        assert isinstance(reply, Ready)
        return reply.max_model_len

    def listen(self) -> None:
        """Deliver the engine's messages on the running loop."""
        if self.failure:
            raise EngineDeadError(self.failure)
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._stop_listening()
            self._loop = loop
            loop.add_reader(self._child.channel.fileno(), self._read)

    def send(self, message: Add | Abort) -> None:
        with contextlib.suppress(EOFError):  # `_read` reports the death, with its cause
            self._child.channel.send(message)

    def close(self, reason: str = "The engine was closed.") -> None:
        if not self.failure:
            self.failure = reason
            self._stop_listening()
            self._child.stop()
            self._on_death()

    def _read(self) -> None:
        try:
            messages = self._child.channel.receive_ready()
        except EOFError:
            return self.close(f"The engine stopped: {self._exit()}.")
        for message in messages:
            if isinstance(message, Updates):
                self._on_updates(message.updates)
            elif isinstance(message, Failed):
                self.close(f"The engine stopped: {message.reason}")
        return None

    def _exit(self) -> str:
        return f"the engine's process {describe_exit(self._child.exit_status())}"

    def _stop_listening(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._child.channel.fileno())
