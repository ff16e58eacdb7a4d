"""Turns a stream of outputs into an HTTP reply, whole or as server-sent events."""

import asyncio
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from core import AsyncLLM, CompletionOutput, Logprob, RequestOutput
from core.errors import EngineDeadError
from core_api.errors import PoisonError, describe, error_response
from core_api.requests import GenerationRequest

Json = dict[str, Any]
IMPOSSIBLE = -9999.0
KEEP_ALIVE_SECONDS = 1.5


def json_response(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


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


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


class Reply(Response, ABC):
    """Generation ends the moment the client hangs up, whether or not anything is being sent."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[Json | None] = None
    """What a stream says of each choice before its first piece."""

    def __init__(
        self,
        llm: AsyncLLM,
        request: GenerationRequest,
        model: str,
        outputs: AsyncGenerator[RequestOutput, None],
    ) -> None:
        super().__init__()
        self._tokenizer = llm.tokenizer
        self._request = request
        self._outputs = outputs
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._prompts: dict[int, RequestOutput] = {}
        self._prompt_scores: dict[int, msgspec.Raw] = {}  # encoded once for all of its choices
        self._generated = 0

    @abstractmethod
    def content(
        self, index: int, prompt: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Json:
        """The fields that hold a choice's text and logprobs: whole, or a stream's next piece."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def answer() -> None:
            async with aclosing(self._outputs):
                if self._request.stream:
                    await self._send_events(send)
                else:
                    await (await self._whole())(scope, receive, send)

        tasks = [asyncio.create_task(answer()), asyncio.create_task(hang_up())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()

    async def _pieces(self) -> AsyncIterator[tuple[int, RequestOutput, CompletionOutput]]:
        async for output in self._outputs:
            self._prompts[output.prompt_index] = output
            for piece in output.outputs:
                if piece.finish_reason == "error":
                    raise PoisonError
                self._generated += len(piece.token_ids)
                yield output.prompt_index * self._request.n + piece.index, output, piece

    async def _whole(self) -> Response:
        joined: dict[int, CompletionOutput] = {}
        try:
            async for index, _, piece in self._pieces():
                if (choice := joined.setdefault(index, piece)) is not piece:
                    choice.text += piece.text
                    choice.token_ids += piece.token_ids
                    choice.finish_reason, choice.stop_reason = (
                        piece.finish_reason,
                        piece.stop_reason,
                    )
                    if choice.logprobs is not None:
                        choice.logprobs += piece.logprobs or ()
        except (EngineDeadError, PoisonError) as error:
            return error_response(error)
        if (
            any(choice.logprobs is not None for choice in joined.values())
            or self._request.prompt_logprobs
        ):
            return await asyncio.to_thread(self._body, joined)  # the tables can be huge
        return self._body(joined)

    def _body(self, joined: dict[int, CompletionOutput]) -> Response:
        choices = [
            self._choice(index, self._prompts[index // self._request.n], joined[index], first=True)
            for index in sorted(joined)
        ]
        return json_response(self._envelope | {"choices": choices, "usage": self._usage()})

    async def _send_events(self, send: Send) -> None:
        silent = True

        async def write(body: bytes, more: bool = True) -> None:
            nonlocal silent
            silent = False
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            """Proxies and clients give up on a silent stream, as during a restart."""
            nonlocal silent
            while True:
                silent = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if silent:
                    await write(b": keep-alive\n\n")

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        request, begun = self._request, set()
        bridge = asyncio.create_task(keep_alive())
        usage = {"usage": None} if request.stream_options.include_usage else {}
        try:
            async for index, prompt, piece in self._pieces():
                first = index not in begun
                begun.add(index)
                if first and self.opening:
                    choices = [{"index": index, **self.opening, "finish_reason": None}]
                    await write(_event(self._envelope | {"choices": choices} | usage))
                news = piece.text or piece.finish_reason or piece.logprobs
                if first or news or request.return_token_ids:
                    choices = [self._choice(index, prompt, piece, first)]
                    await write(_event(self._envelope | {"choices": choices} | usage))
            if usage:
                await write(_event(self._envelope | {"choices": [], "usage": self._usage()}))
        except (EngineDeadError, PoisonError) as error:
            await write(_event(describe(error)[1]))
        finally:
            bridge.cancel()
        await write(b"data: [DONE]\n\n", more=False)

    def _choice(
        self, index: int, prompt: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Json:
        body = {"index": index, **self.content(index, prompt, choice, first)}
        body |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        if self._request.return_token_ids:
            body["token_ids"] = choice.token_ids
            body |= {"prompt_token_ids": prompt.prompt_token_ids} if first else {}
        if first and (top := self._request.prompt_logprobs) is not None:
            body["prompt_logprobs"] = self._scored_prompt(prompt, top)
        return body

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
        prompted = sum(len(prompt.prompt_token_ids) for prompt in self._prompts.values())
        cached = sum(prompt.num_cached_tokens for prompt in self._prompts.values())
        drafted = sum(prompt.num_drafted_tokens for prompt in self._prompts.values())
        accepted = sum(prompt.num_accepted_tokens for prompt in self._prompts.values())
        return {
            "prompt_tokens": prompted,
            "completion_tokens": self._generated,
            "total_tokens": prompted + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }
