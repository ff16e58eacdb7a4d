"""Sends an answer over HTTP, whole or as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from core.errors import CoreError
from core_api.errors import ApiError, Json, describe
from core_api.run import Run

KEEP_ALIVE_SECONDS = 1.5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_event(kind: str, **body: object) -> bytes:
    return b"event: " + kind.encode() + b"\n" + event({"type": kind, **body})


class Answer(ABC):
    """A run, in one protocol's words."""

    def __init__(self, run: Run, stream: bool) -> None:
        self.run, self.stream = run, stream

    @abstractmethod
    async def whole(self) -> bytes:
        """As JSON."""

    @abstractmethod
    def events(self) -> AsyncGenerator[bytes, None]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """How a stream ends that cannot go on."""


class Reply(Response):
    """Generation ends the moment the client hangs up, whether or not anything is being sent."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def answer() -> None:
            if self._answer.stream:
                await self._send_events(send)
            else:
                await (await self._whole(scope["path"]))(scope, receive, send)

        tasks = [asyncio.create_task(answer()), asyncio.create_task(hang_up())]
        async with aclosing(self._answer.run):
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _whole(self, path: str) -> Response:
        try:
            return Response(await self._answer.whole(), media_type="application/json")
        except CoreError as error:
            return describe(error).response(path)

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

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        bridge, ending = asyncio.create_task(keep_alive()), b""
        try:
            async with aclosing(self._answer.events()) as events:
                async for each in events:
                    await write(each)
        except CoreError as error:
            ending = self._answer.failure(describe(error))
        finally:
            bridge.cancel()
        await write(ending, more=False)
