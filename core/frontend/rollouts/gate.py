"""Keeps `AsyncLLM`'s requests out of an engine that is asleep or changing its weights."""

import asyncio
from collections.abc import Callable
from typing import Literal, get_args

from core.errors import InvalidRequestError
from core.frontend.output_processor import OutputProcessor
from core.frontend.request_state import RequestState
from core.frontend.supervision.replica_pool import ReplicaPool
from core.messages import EngineOutput

PauseMode = Literal["abort", "wait", "keep"]

_POLL_SECONDS = 0.005


def check_mode(mode: str, modes: tuple[str, ...] = get_args(PauseMode)) -> None:
    if mode not in modes:
        raise InvalidRequestError(
            f"mode should be one of {', '.join(modes)}, not {mode!r}.", "mode"
        )


class RequestGate:
    """Makes new requests wait while it is closed, and empties the engine of the others.

    It belongs to the event loop.
    """

    def __init__(
        self,
        pool: ReplicaPool,
        output_processor: OutputProcessor,
        wake_streams: Callable[[], None],
    ) -> None:
        self._pool, self._requests, self._wake_streams = pool, output_processor, wake_streams
        self.is_open = True
        self.on_entry: Callable[[list[RequestState]], None] = lambda states: None
        """Called with prompts as they pass, before the engine has them."""

    @property
    def keeps_requests(self) -> bool:
        """Whether requests that were running wait to be resumed."""
        return not self.is_open and self._requests.num_unfinished > 0

    async def close(self, mode: PauseMode) -> None:
        """Return once the engine has no request: each is aborted, finished, or kept for later."""
        was_open, self.is_open = self.is_open, False
        ids = self._requests.unfinished_ids()
        if mode == "abort":
            self._pool.abort(ids)
            self._requests.process(
                [EngineOutput(each, [], finish_reason="abort") for each in ids], 0
            )
        elif was_open:
            # A stream that was paused for a slow reader must run too, or it would never finish.
            self._pool.pause(ids, mode == "keep")
            while mode == "wait" and self._requests.num_unfinished:
                self._pool.check_health()
                await asyncio.sleep(_POLL_SECONDS)

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._pool.pause(self._requests.unfinished_ids(), False)
            self._wake_streams()

    def pause(self, ids: list[int], paused: bool) -> None:
        """Pause or resume a stream for its reader's sake, unless the gate has charge of it."""
        if self.is_open:
            self._pool.pause(ids, paused)
