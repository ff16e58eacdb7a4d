"""The output of one HTTP request, in a form that is common to all protocols."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from core import CompletionOutput, RequestOutput
from core_api.errors import ApiError, Json
from core_api.request_queue import RequestQueue


@dataclass(slots=True)
class ChoiceDelta:
    """The new output of one choice."""

    index: int
    """The choice's index in the response, counted over all the request's prompts."""
    prompt: RequestOutput
    output: CompletionOutput
    first: bool
    """Whether this is the choice's first delta."""


class OutputStream:
    """Iterates over the engine's outputs for one HTTP request, and counts its token usage.

    Its holder must close it, which aborts whatever has not finished.
    """

    def __init__(
        self,
        outputs: AsyncGenerator[RequestOutput, None],
        prompt_lengths: list[int],
        n: int,
        queue: RequestQueue,
        max_logprobs: int,
        image_bytes: int,
    ) -> None:
        """It frees its places in the `queue` as its choices start and end."""
        self._outputs, self._n, self._queue = outputs, n, queue
        self._max_logprobs, self._image_bytes = max_logprobs, image_bytes
        self._unfinished = len(prompt_lengths) * n
        self._waiting_tokens = dict(enumerate(prompt_lengths))
        self._latest: dict[int, RequestOutput] = {}
        self.generated = 0
        self.finished = False
        self.first_output_at: float | None = None

    def total(self, count: Callable[[RequestOutput], int]) -> int:
        """Sum a count over the latest output of each prompt."""
        return sum(map(count, self._latest.values()))

    @property
    def prompt_tokens(self) -> int:
        return self.total(lambda prompt: len(prompt.prompt_token_ids))

    @property
    def cached_tokens(self) -> int:
        return self.total(lambda prompt: prompt.num_cached_tokens)

    def transfer(self) -> Json:
        """The field that a prefill server adds to its response, for the decode server."""
        each = [self._latest[index].kv_transfer_params for index in sorted(self._latest)]
        if not (each and each[0]):
            return {}
        return {"kv_transfer_params": each[0] | ({"further_prompts": each[1:]} if each[1:] else {})}

    async def deltas(self) -> AsyncIterator[ChoiceDelta]:
        started, started_by_prompt = set(), Counter[int]()
        async for prompt in self._outputs:
            self._latest[prompt.prompt_index] = prompt
            for output in prompt.outputs:
                if output.finish_reason == "error":
                    raise _as_error(output)
                if output.finish_reason:
                    self._unfinished -= 1
                    self._queue.release(1, 0)
                    self.finished = not self._unfinished
                self.generated += len(output.token_ids)
                index = prompt.prompt_index * self._n + output.index
                if first := index not in started:
                    started.add(index)
                    self.first_output_at = self.first_output_at or time.monotonic()
                    started_by_prompt[prompt.prompt_index] += 1
                    if started_by_prompt[prompt.prompt_index] == self._n:
                        self._queue.release(0, self._waiting_tokens.pop(prompt.prompt_index))
                yield ChoiceDelta(index, prompt, output, first)

    async def collect(self) -> list[ChoiceDelta]:
        """Wait for the end, and return each choice as a single delta, in order."""
        merged: dict[int, ChoiceDelta] = {}
        logprobs = 0
        async for delta in self.deltas():
            logprobs += sum(map(len, delta.output.logprobs or ()))
            if logprobs > self._max_logprobs:
                limit = f"--max-response-logprobs, {self._max_logprobs}"
                raise ApiError(
                    400, f"The answer has more logprobs than {limit}. Stream it.", "logprobs"
                )
            total, new = merged.setdefault(delta.index, delta).output, delta.output
            if total is not new:
                total.text += new.text
                total.token_ids += new.token_ids
                total.finish_reason, total.stop_reason = new.finish_reason, new.stop_reason
                if total.logprobs is not None:
                    total.logprobs += new.logprobs or ()
        return [merged[index] for index in sorted(merged)]

    async def aclose(self) -> None:
        self._queue.release(self._unfinished, sum(self._waiting_tokens.values()), self._image_bytes)
        self._unfinished, self._waiting_tokens, self._image_bytes = 0, {}, 0
        await self._outputs.aclose()


def _as_error(output: CompletionOutput) -> ApiError:
    if output.stop_reason:
        message = f"The grammar could not be enforced to the end: {output.stop_reason}."
        return ApiError(400, message, "structured_outputs")
    message = "This request stopped the engine each time that it ran. The log has the cause."
    # Without the header, the official clients would retry it, and crash the engine again.
    return ApiError(500, message, headers={"x-should-retry": "false"})
