"""The response format that completions and chat completions share."""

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
from core_api.generation import ChoiceDelta, OutputStream
from core_api.http_response import ResponseBuilder, sse_event
from core_api.protocols.generation_request import GenerationRequest

_MIN_LOGPROB = -9999.0
_DONE = b"data: [DONE]\n\n"
_INLINE_TOKENS = 2000


def finite(logprob: float) -> float:
    """JSON has no infinity, so an impossible token gets OpenAI's -9999."""
    return logprob if math.isfinite(logprob) else _MIN_LOGPROB


def likeliest(token: int, position: dict[int, Logprob], top: int) -> list[tuple[int, Logprob]]:
    """Return the logprobs of the actual token and of the `top` likeliest ones."""
    return [(i, score) for i, score in position.items() if i == token or score.rank <= top]


def _logprob_entry(score: Logprob) -> Json:
    return {
        "logprob": finite(score.logprob),
        "rank": score.rank,
        "decoded_token": score.decoded_token,
    }


class ChoicesBuilder(ResponseBuilder):
    """The base builder for OpenAI's responses that hold a list of `choices`."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]
    first_chunk: ClassVar[Json | None] = None
    """The fields of a chunk that a stream sends for each choice, before any of its output."""
    has_one_prompt: ClassVar[bool] = False
    """If so, the prompt's ids and logprobs are also at the top level, where vLLM has them."""

    def __init__(
        self, llm: AsyncLLM, request: GenerationRequest, model: str, generation: OutputStream
    ) -> None:
        super().__init__(generation, request.stream)
        self._tokenizer = llm.tokenizer
        self._request = request
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object_name if request.stream else self.object_name,
            "created": int(time.time()),
            "model": model,
        }
        self._encoded_prompt_logprobs: dict[int, msgspec.Raw] = {}  # shared by a prompt's choices

    @abstractmethod
    def content(self, delta: ChoiceDelta) -> list[Json]:
        """Return the fields that hold the delta's text and logprobs. A stream gets a chunk for each
        dict; otherwise there is exactly one."""

    def reasoning_tokens(self) -> int:
        return 0

    async def build(self) -> bytes:
        deltas = await self.generation.collect()

        def write() -> bytes:
            choices = [choice for delta in deltas for choice in self._choices(delta)]
            body = self._envelope | {"choices": choices, "usage": self._usage()}
            body |= self._prompt_fields(deltas[0].prompt) if self.has_one_prompt else {}
            return msgspec.json.encode(body | self.generation.transfer())

        scored = deltas[0].output.logprobs is not None or deltas[0].prompt.prompt_logprobs
        long = scored or self.generation.generated > _INLINE_TOKENS  # logprob tables can be huge
        return await asyncio.to_thread(write) if long else write()

    async def events(self) -> AsyncGenerator[bytes, None]:
        request, options = self._request, self._request.stream_options

        # Only the choice and the usage differ from one chunk to the next.
        encode = msgspec.json.encode
        frame = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        tail = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

        def chunk(choice: Json) -> bytes:
            if options.include_usage and options.continuous_usage_stats:
                return sse_event(self._envelope | {"choices": [choice], "usage": self._usage()})
            return frame + encode(choice) + tail

        def with_prompt_ids(event: bytes, prompt: RequestOutput) -> bytes:
            ids = encode(prompt.prompt_token_ids)
            return event.removesuffix(b"}\n\n") + b',"prompt_token_ids":' + ids + b"}\n\n"

        num_opened = 0
        async for delta in self.generation.deltas():
            output = delta.output
            # The openai client needs each choice's first chunk to come in the order of the indices.
            while self.first_chunk and num_opened <= delta.index:
                opening = chunk({"index": num_opened, **self.first_chunk, "finish_reason": None})
                adds_ids = self.has_one_prompt and request.return_token_ids and not num_opened
                yield with_prompt_ids(opening, delta.prompt) if adds_ids else opening
                num_opened += 1
            has_content = output.text or output.finish_reason or output.logprobs
            if delta.first and delta.prompt.prompt_logprobs:
                yield await asyncio.to_thread(
                    lambda p: b"".join(map(chunk, self._choices(p))), delta
                )
            elif delta.first or has_content or request.return_token_ids:
                for choice in self._choices(delta):
                    yield chunk(choice)
            else:
                self.content(delta)  # no chunk to send, but the parser counts its tokens
        if options.include_usage:
            yield sse_event(self._envelope | {"choices": [], "usage": self._usage()})
        yield _DONE

    def error_event(self, error: ApiError) -> bytes:
        return sse_event(error.openai()) + _DONE

    def _choices(self, delta: ChoiceDelta) -> list[Json]:
        output, prompt = delta.output, delta.prompt
        choices = self.content(delta)
        for each in choices:
            each["index"] = delta.index
            each.setdefault("finish_reason", output.finish_reason if each is choices[-1] else None)
        body = choices[-1]
        body["stop_reason"] = output.stop_reason
        if self._request.return_token_ids:
            body["token_ids"] = output.token_ids
        if delta.first:
            body |= self._prompt_fields(prompt)
        return choices

    def _prompt_fields(self, prompt: RequestOutput) -> Json:
        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = prompt.prompt_token_ids
        if (top := self._request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs(prompt, top)
        return fields

    def _prompt_logprobs(self, prompt: RequestOutput, top: int) -> msgspec.Raw:
        if prompt.prompt_index not in self._encoded_prompt_logprobs:
            scored = zip(prompt.prompt_token_ids, prompt.prompt_logprobs or (), strict=True)
            table = [
                {i: _logprob_entry(p) for i, p in likeliest(token, position, top)}
                if position
                else None
                for token, position in scored
            ]
            self._encoded_prompt_logprobs[prompt.prompt_index] = msgspec.Raw(
                msgspec.json.encode(table)
            )
        return self._encoded_prompt_logprobs[prompt.prompt_index]

    def _usage(self) -> Json:
        generation = self.generation
        drafted = generation.total(lambda prompt: prompt.num_drafted_tokens)
        accepted = generation.total(lambda prompt: prompt.num_accepted_tokens)
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.generated,
            "total_tokens": generation.prompt_tokens + generation.generated,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self.reasoning_tokens(),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
