"""The output of one HTTP request, in a form that is common to all protocols."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from core import CompletionOutput, RequestOutput
from core_api.errors import ApiError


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
        prompts: int,
        n: int,
        release: Callable[[int], None],
    ) -> None:
        """`release` is given the number of choices that have ended, to free their queue places."""
        self._outputs, self._n, self._release = outputs, n, release
        self._unfinished = prompts * n
        self._latest: dict[int, RequestOutput] = {}
        self.generated = 0

    def total(self, count: Callable[[RequestOutput], int]) -> int:
        """Sum a count over the latest output of each prompt."""
        return sum(map(count, self._latest.values()))

    @property
    def prompt_tokens(self) -> int:
        return self.total(lambda prompt: len(prompt.prompt_token_ids))

    @property
    def cached_tokens(self) -> int:
        return self.total(lambda prompt: prompt.num_cached_tokens)

    async def deltas(self) -> AsyncIterator[ChoiceDelta]:
        started = set()
        async for prompt in self._outputs:
            self._latest[prompt.prompt_index] = prompt
            for output in prompt.outputs:
                if output.finish_reason == "error":
                    raise _as_error(output)
                if output.finish_reason:
                    self._unfinished -= 1
                    self._release(1)
                self.generated += len(output.token_ids)
                index = prompt.prompt_index * self._n + output.index
                yield ChoiceDelta(index, prompt, output, index not in started)
                started.add(index)

    async def collect(self) -> list[ChoiceDelta]:
        """Wait for the end, and return each choice as a single delta, in order."""
        merged: dict[int, ChoiceDelta] = {}
        async for delta in self.deltas():
            total, new = merged.setdefault(delta.index, delta).output, delta.output
            if total is not new:
                total.text += new.text
                total.token_ids += new.token_ids
                total.finish_reason, total.stop_reason = new.finish_reason, new.stop_reason
                if total.logprobs is not None:
                    total.logprobs += new.logprobs or ()
        return [merged[index] for index in sorted(merged)]

    async def aclose(self) -> None:
        self._release(self._unfinished)
        self._unfinished = 0
        await self._outputs.aclose()


def _as_error(output: CompletionOutput) -> ApiError:
    if output.stop_reason:
        message = f"The grammar could not be enforced to the end: {output.stop_reason}."
        return ApiError(400, message, "structured_outputs")
    message = "This request stopped the engine each time that it ran. The log has the cause."
    # Without the header, the official clients would retry it, and crash the engine again.
    return ApiError(500, message, headers={"x-should-retry": "false"})
