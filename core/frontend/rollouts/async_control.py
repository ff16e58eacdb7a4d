"""Sleeping and weight updates for `AsyncLLM`, whose requests may be running at the time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from core.errors import InvalidRequestError
from core.frontend.rollouts.control import RolloutControl
from core.frontend.rollouts.gate import PauseMode, RequestGate, check_mode
from core.frontend.rollouts.update_files import Weights

T = TypeVar("T")


class AsyncRolloutControl:
    """Runs a `RolloutControl` off the event loop, with the gate closed whenever it needs that."""

    def __init__(self, control: RolloutControl, gate: RequestGate) -> None:
        self._control, self._gate = control, gate
        self._last: asyncio.Task[object] | None = None
        gate.on_entry = control.add_salt

    async def sleep(self, level: int, mode: PauseMode) -> None:
        self._control.check_level(level)
        check_mode(mode)

        async def sleep() -> None:
            await self._gate.close(mode)
            await asyncio.to_thread(self._control.sleep, level)

        await self._in_turn(sleep)

    async def wake_up(self, tags: Sequence[str] | None) -> None:
        await self._in_turn(lambda: asyncio.to_thread(self._control.wake_up, tags))

    async def update_weights(self, weights: Weights, partial: bool, mode: PauseMode) -> int:
        check_mode(mode, ("wait", "abort"))

        async def update() -> int:
            if mode == "wait" and self._gate.keeps_requests:
                raise InvalidRequestError(
                    'Requests were kept by sleep(mode="keep"), and would go on with other weights. '
                    'Wake up first to let them finish, or update with mode="abort".',
                    "mode",
                )
            files = await asyncio.to_thread(self._control.open, weights)
            staged = await asyncio.to_thread(self._control.stage, files, partial)
            await self._gate.close(mode)
            return await asyncio.to_thread(self._control.apply, staged)

        return await self._in_turn(update)

    async def _in_turn(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run an operation after the earlier ones, and to its end even if its caller leaves."""
        previous = self._last

        async def run() -> T:
            if previous and not previous.done():
                await asyncio.wait([previous])
            try:
                return await operation()
            finally:
                # A cancelled operation, as when its loop closes, may still be running on a thread.
                if not (self._control.is_sleeping or task.cancelling()):
                    self._gate.open()

        self._last = task = asyncio.create_task(run())
        return await asyncio.shield(task)
