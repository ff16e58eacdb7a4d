"""What `AsyncLLM.embed`, `score` and `classify` return."""

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from typing import Any

from core.errors import RequestAbortedError
from core.frontend.outputs import RequestOutput
from core.frontend.pooling.outputs import PoolingRequestOutput
from core.frontend.pooling.processor import PoolingBatch
from core.frontend.request_state import RequestState


class PoolingJob:
    """Inputs that are tokenised and valid. Awaiting it, once, runs them and gives their outputs in
    order. Cancelling that aborts them."""

    def __init__(
        self,
        batch: PoolingBatch,
        run: Callable[[list[RequestState]], AsyncGenerator[RequestOutput, None]],
    ) -> None:
        self._batch, self._stream = batch, run(batch.states)

    @property
    def prompt_lengths(self) -> list[int]:
        """The tokens of each prompt that will run."""
        return [len(state.requests[0].prompt) for state in self._batch.states]

    def __await__(self) -> Generator[Any, None, list[PoolingRequestOutput]]:
        return self._run().__await__()

    async def _run(self) -> list[PoolingRequestOutput]:
        async with aclosing(self._stream):
            async for output in self._stream:
                if any(choice.finish_reason == "abort" for choice in output.outputs):
                    raise RequestAbortedError("The engine was paused. Send the request again.")
        return self._batch.outputs()
