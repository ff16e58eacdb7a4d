"""Sends a generation over HTTP, as one JSON body or as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from core.errors import CoreError
from core_api.errors import ApiError, Json, as_api_error
from core_api.generation import OutputStream
from core_api.pooled import PooledOutputs

KEEP_ALIVE_SECONDS = 1.5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # otherwise nginx buffers the events
]


def json_response(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def sse_event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_sse_event(kind: str, **body: object) -> bytes:
    return b"event: " + kind.encode() + b"\n" + sse_event({"type": kind, **body})


class BodyBuilder(ABC):
    """Formats a request's outputs as one JSON body."""

    generation: OutputStream | PooledOutputs

    @abstractmethod
    async def build(self) -> bytes:
        """Wait for the end of the outputs, and return the body."""


class ResponseBuilder(BodyBuilder):
    """Formats a generation as one protocol's response, whole or as a stream."""

    generation: OutputStream

    def __init__(self, generation: OutputStream, stream: bool) -> None:
        self.generation, self.stream = generation, stream

    @abstractmethod
    def events(self) -> AsyncGenerator[bytes, None]:
        """Yield the encoded server-sent events."""

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes:
        """Return the events that end a stream after an error."""


class GenerationResponse(Response):
    """An ASGI response that aborts its generation as soon as the client disconnects.

    It listens for the disconnect itself, since it may have nothing to send for a long time.
    """

    def __init__(self, builder: BodyBuilder) -> None:
        super().__init__()
        self._builder = builder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def respond() -> None:
            if isinstance(self._builder, ResponseBuilder) and self._builder.stream:
                await self._send_events(self._builder, send)
            else:
                await (await self._json_response(scope["path"]))(scope, receive, send)

        tasks = [asyncio.create_task(respond()), asyncio.create_task(wait_for_disconnect())]
        async with aclosing(self._builder.generation):
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _json_response(self, path: str) -> Response:
        try:
            return Response(await self._builder.build(), media_type="application/json")
        except CoreError as error:
            return as_api_error(error).response(path)

    async def _send_events(self, builder: ResponseBuilder, send: Send) -> None:
        silent = True

        async def write(body: bytes, more: bool = True) -> None:
            nonlocal silent
            silent = False
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            """Proxies and clients time out on a silent stream, such as during an engine restart."""
            nonlocal silent
            while True:
                silent = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if silent:
                    await write(b": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keep_alive_task, ending = asyncio.create_task(keep_alive()), b""
        try:
            async with aclosing(builder.events()) as events:
                async for each in events:
                    await write(each)
        except CoreError as error:
            ending = builder.error_event(as_api_error(error))
        finally:
            keep_alive_task.cancel()
        await write(ending, more=False)
