"""A request on its way through the engine, as every protocol sees it."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from core import CompletionOutput, RequestOutput
from core_api.errors import ApiError


@dataclass(slots=True)
class Piece:
    """What is new of one choice."""

    index: int
    """Among the choices of all the prompts."""
    prompt: RequestOutput
    output: CompletionOutput
    first: bool


class Run:
    """Whoever holds one must close it, which aborts whatever has not finished."""

    def __init__(
        self,
        outputs: AsyncGenerator[RequestOutput, None],
        prompts: int,
        n: int,
        release: Callable[[int], None],
    ) -> None:
        self._outputs, self._n, self._release = outputs, n, release
        self._unfinished = prompts * n
        self._prompts: dict[int, RequestOutput] = {}
        self.generated = 0

    def total(self, count: Callable[[RequestOutput], int]) -> int:
        return sum(map(count, self._prompts.values()))

    @property
    def prompt_tokens(self) -> int:
        return self.total(lambda prompt: len(prompt.prompt_token_ids))

    @property
    def cached_tokens(self) -> int:
        return self.total(lambda prompt: prompt.num_cached_tokens)

    async def pieces(self) -> AsyncIterator[Piece]:
        begun = set()
        async for prompt in self._outputs:
            self._prompts[prompt.prompt_index] = prompt
            for output in prompt.outputs:
                if output.finish_reason == "error":
                    raise _failure(output)
                if output.finish_reason:
                    self._unfinished -= 1
                    self._release(1)
                self.generated += len(output.token_ids)
                index = prompt.prompt_index * self._n + output.index
                yield Piece(index, prompt, output, index not in begun)
                begun.add(index)

    async def joined(self) -> list[Piece]:
        """Each choice as one piece, in order."""
        wholes: dict[int, Piece] = {}
        async for piece in self.pieces():
            if (whole := wholes.setdefault(piece.index, piece).output) is not (new := piece.output):
                whole.text += new.text
                whole.token_ids += new.token_ids
                whole.finish_reason, whole.stop_reason = new.finish_reason, new.stop_reason
                if whole.logprobs is not None:
                    whole.logprobs += new.logprobs or ()
        return [wholes[index] for index in sorted(wholes)]

    async def aclose(self) -> None:
        self._release(self._unfinished)
        self._unfinished = 0
        await self._outputs.aclose()


def _failure(output: CompletionOutput) -> ApiError:
    if output.stop_reason:
        message = f"The grammar could not be enforced to the end: {output.stop_reason}."
        return ApiError(400, message, "structured_outputs")
    message = "This request stopped the engine each time that it ran. The log has the cause."
    # The official clients would retry, as on any 500.
    return ApiError(500, message, headers={"x-should-retry": "false"})
