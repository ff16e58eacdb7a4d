"""The checks that every request passes before it reaches a route."""

import asyncio
import hashlib
import hmac
from collections import Counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core_api.body import check_body, too_large
from core_api.errors import ApiError, as_api_error
from core_api.settings import ServeSettings

_PROBE_PATHS = ("/health", "/ready")
_INLINE_BYTES = 1 << 18  # a larger body is checked on a thread


def _digest(key: bytes) -> bytes:
    """Keys are compared as digests, so that timing reveals nothing, not even their length."""
    return hashlib.sha256(key).digest()


class AccessMiddleware:
    """ASGI middleware that checks the API key and body limits, and counts statuses."""

    def __init__(self, app: ASGIApp, settings: ServeSettings, statuses: Counter[int]) -> None:
        self._app, self._settings, self._statuses = app, settings, statuses
        self._keys = [_digest(key.encode()) for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PROBE_PATHS:
            return await self._app(scope, receive, send)

        response_started = False

        async def send_and_count(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                self._statuses[message["status"]] += 1
            await send(message)

        headers = dict(scope["headers"])
        try:
            self._check_key(headers)
            body = await self._read_body(headers, receive)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send_and_count)
        except ConnectionError:
            return None
        pending = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        try:
            return await self._app(scope, replay, send_and_count)
        except Exception as error:  # caught here, so that the 500 is counted and gets CORS headers
            if response_started:
                raise
            return await as_api_error(error).response(scope["path"])(scope, receive, send_and_count)

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        if not self._keys:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        presented = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        digests = [_digest(each.strip()) for each in presented]
        if not sum(hmac.compare_digest(each, key) for each in digests for key in self._keys):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def _read_body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        limit = self._settings.max_body_bytes
        if int(headers.get(b"content-length", 0)) > limit:
            raise too_large(self._settings)
        chunks, size, more = [], 0, True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ConnectionError
            chunks.append(message.get("body", b""))
            if (size := size + len(chunks[-1])) > limit:
                raise too_large(self._settings)
            more = message.get("more_body", False)
        body = b"".join(chunks)
        if size < _INLINE_BYTES:
            check_body(body, self._settings)
        else:
            await asyncio.to_thread(check_body, body, self._settings)
        return body
