"""The answer that completions and chat share: a list of choices, or a stream of their pieces."""

import asyncio
import math
import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator
from typing import ClassVar

import msgspec

from core import AsyncLLM, Logprob, RequestOutput
from core_api.errors import ApiError, Json
from core_api.protocols.generation import GenerationRequest
from core_api.replies import Answer, event
from core_api.run import Piece, Run

IMPOSSIBLE = -9999.0
_DONE = b"data: [DONE]\n\n"
_INLINE_TOKENS = 2000


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else IMPOSSIBLE


def likeliest(token: int, position: dict[int, Logprob], top: int) -> list[tuple[int, Logprob]]:
    """The token that is at a position, and the `top` likeliest there."""
    return [(i, score) for i, score in position.items() if i == token or score.rank <= top]


def _scores(score: Logprob) -> Json:
    return {
        "logprob": finite(score.logprob),
        "rank": score.rank,
        "decoded_token": score.decoded_token,
    }


class Choices(Answer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[Json | None] = None
    """What a stream says of each choice before its first piece."""

    def __init__(self, llm: AsyncLLM, request: GenerationRequest, model: str, run: Run) -> None:
        super().__init__(run, request.stream)
        self._tokenizer = llm.tokenizer
        self._request = request
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_scores: dict[int, msgspec.Raw] = {}  # encoded once for all of its choices

    @abstractmethod
    def content(self, piece: Piece) -> list[Json]:
        """The fields that hold a choice's text and logprobs: one set for a whole choice, and for a
        stream's piece one for each chunk."""

    def reasoning_tokens(self) -> int:
        return 0

    async def whole(self) -> bytes:
        pieces = await self.run.joined()

        def write() -> bytes:
            choices = [choice for piece in pieces for choice in self._choices(piece)]
            return msgspec.json.encode(
                self._envelope | {"choices": choices, "usage": self._usage()}
            )

        scored = pieces[0].output.logprobs is not None or pieces[0].prompt.prompt_logprobs
        long = scored or self.run.generated > _INLINE_TOKENS  # the tables can be huge
        return await asyncio.to_thread(write) if long else write()

    async def events(self) -> AsyncGenerator[bytes, None]:
        request, options = self._request, self._request.stream_options

        # Only the choice and the usage differ from one chunk to the next.
        encode = msgspec.json.encode
        frame = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        tail = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

        def chunk(choice: Json) -> bytes:
            if options.include_usage and options.continuous_usage_stats:
                return event(self._envelope | {"choices": [choice], "usage": self._usage()})
            return frame + encode(choice) + tail

        opened = 0
        async for piece in self.run.pieces():
            output = piece.output
            while self.opening and opened <= piece.index:  # the openai client needs them in order
                yield chunk({"index": opened, **self.opening, "finish_reason": None})
                opened += 1
            news = output.text or output.finish_reason or output.logprobs
            if piece.first and piece.prompt.prompt_logprobs:
                yield await asyncio.to_thread(
                    lambda p: b"".join(map(chunk, self._choices(p))), piece
                )
            elif piece.first or news or request.return_token_ids:
                for choice in self._choices(piece):
                    yield chunk(choice)
            else:
                self.content(piece)  # it has nothing to say, but its tokens count
        if options.include_usage:
            yield event(self._envelope | {"choices": [], "usage": self._usage()})
        yield _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.openai()) + _DONE

    def _choices(self, piece: Piece) -> list[Json]:
        output, prompt = piece.output, piece.prompt
        choices = self.content(piece)
        for each in choices:
            each["index"] = piece.index
            each.setdefault("finish_reason", output.finish_reason if each is choices[-1] else None)
        body = choices[-1]
        body["stop_reason"] = output.stop_reason
        if self._request.return_token_ids:
            body["token_ids"] = output.token_ids
            body |= {"prompt_token_ids": prompt.prompt_token_ids} if piece.first else {}
        if piece.first and (top := self._request.prompt_logprobs) is not None:
            body["prompt_logprobs"] = self._scored_prompt(prompt, top)
        return choices

    def _scored_prompt(self, prompt: RequestOutput, top: int) -> msgspec.Raw:
        if prompt.prompt_index not in self._prompt_scores:
            scored = zip(prompt.prompt_token_ids, prompt.prompt_logprobs or (), strict=True)
            table = [
                {i: _scores(p) for i, p in likeliest(token, position, top)} if position else None
                for token, position in scored
            ]
            self._prompt_scores[prompt.prompt_index] = msgspec.Raw(msgspec.json.encode(table))
        return self._prompt_scores[prompt.prompt_index]

    def _usage(self) -> Json:
        run = self.run
        drafted = run.total(lambda prompt: prompt.num_drafted_tokens)
        accepted = run.total(lambda prompt: prompt.num_accepted_tokens)
        return {
            "prompt_tokens": run.prompt_tokens,
            "completion_tokens": run.generated,
            "total_tokens": run.prompt_tokens + run.generated,
            "prompt_tokens_details": {"cached_tokens": run.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self.reasoning_tokens(),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
