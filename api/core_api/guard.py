"""What every request passes before a route sees it: the key, and the limits on its body."""

import asyncio
import hashlib
import hmac
from collections import Counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core_api.body import screen, too_large
from core_api.errors import ApiError, describe
from core_api.settings import ServeSettings

PROBES = ("/health", "/ready")
_INLINE_BYTES = 1 << 18


def _digest(key: bytes) -> bytes:
    """Keys are compared as these, so that the time taken does not even tell their length."""
    return hashlib.sha256(key).digest()


class Guard:
    def __init__(self, app: ASGIApp, settings: ServeSettings, statuses: Counter[int]) -> None:
        self._app, self._settings, self._statuses = app, settings, statuses
        self._keys = [_digest(key.encode()) for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBES:
            return await self._app(scope, receive, send)

        begun = False

        async def count(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                begun = True
                self._statuses[message["status"]] += 1
            await send(message)

        headers = dict(scope["headers"])
        try:
            self._check_key(headers)
            body = await self._read(headers, receive)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, count)
        except ConnectionError:
            return None
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        try:
            return await self._app(scope, replay, count)
        except Exception as error:  # here, so that it is counted and gets CORS headers
            if begun:
                raise
            return await describe(error).response(scope["path"])(scope, receive, count)

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        if not self._keys:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        digests = [_digest(each.strip()) for each in offered]
        if not sum(hmac.compare_digest(each, key) for each in digests for key in self._keys):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def _read(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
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
            screen(body, self._settings)
        else:
            await asyncio.to_thread(screen, body, self._settings)
        return body
