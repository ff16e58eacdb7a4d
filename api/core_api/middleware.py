"""The checks that every request passes before it reaches a route."""

import asyncio
import hashlib
import hmac
import time
from collections import Counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core_api.body import check_body, too_large
from core_api.errors import ApiError, as_api_error
from core_api.service import Service
from core_api.settings import ServeSettings

PROBE_PATHS = ("/health", "/ready")
PAGE_STATUS_PATH = "/ui/status"
_MONITORING_PATHS = ("/metrics", PAGE_STATUS_PATH)  # answered even when the server is full
_INLINE_BYTES = 1 << 18  # a larger body is checked on a thread
_OPEN_BODIES = (
    32  # large bodies are refused once all together have this many times the limit on one
)
_HURRY_SECONDS = 2.0
_CLOSE = {"Connection": "close"}


def _digest(key: bytes) -> bytes:
    """Keys are compared as digests, so that timing reveals nothing, not even their length."""
    return hashlib.sha256(key).digest()


class AccessMiddleware:
    """ASGI middleware that checks the API key, reads a body within limits, and counts statuses."""

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        settings: ServeSettings,
        max_requests: int,
        statuses: Counter[int],
    ) -> None:
        self._app, self._service, self._settings, self._statuses = app, service, settings, statuses
        self._keys = [_digest(key.encode()) for key in settings.api_key]
        self._max_requests, self._open_requests, self._open_body_bytes = max_requests, 0, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBE_PATHS:
            return await self._app(scope, receive, send)

        response_started = False

        async def send_and_count(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                if (scope["path"], message["status"]) != (PAGE_STATUS_PATH, 200):
                    self._statuses[message["status"]] += 1
            await send(message)

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        headers, body = dict(scope["headers"]), bytearray()
        is_full = self._open_requests >= self._max_requests
        is_extra = is_full and scope["path"] not in _MONITORING_PATHS
        self._open_requests += not is_extra
        try:
            self._check_key(headers)
            # Even an extra request is read, or its client could get a reset and not the answer.
            await self._read_body(headers, receive, body, hurry=is_extra)
            if is_extra:
                raise _busy(503, f"{self._max_requests} requests, all that `ulimit -n` allows,")
            pending = [{"type": "http.request", "body": await self._checked(bytes(body))}]
            await self._app(scope, replay, send_and_count)
        except ConnectionAbortedError:
            pass
        except Exception as error:  # caught here, so that a 500 is counted and gets CORS headers
            if response_started:
                raise
            await as_api_error(error).response(scope["path"])(scope, receive, send_and_count)
        finally:
            self._open_requests -= not is_extra
            self._open_body_bytes -= len(body)

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        if not self._keys:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        presented = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        digests = [_digest(each.strip()) for each in presented]
        if not sum(hmac.compare_digest(each, key) for each in digests for key in self._keys):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def _read_body(
        self, headers: dict[bytes, bytes], receive: Receive, body: bytearray, hurry: bool
    ) -> None:
        """Read into `body`. A slow client gets little time in a `hurry`, or during a drain."""
        limit, began, more = self._settings.max_body_bytes, time.monotonic(), True
        if int(headers.get(b"content-length", 0)) > limit:
            raise too_large(self._settings)
        while more:
            waited = time.monotonic() - began
            if waited > self._settings.request_read_timeout * (1 + len(body) / 2**20):
                problem = "The body did not arrive within --request-read-timeout. Send it again."
                raise ApiError(408, problem, headers=_CLOSE)
            if waited > _HURRY_SECONDS and (hurry or self._service.draining):
                problem = "The server cannot wait for the rest of the body now. Send it again."
                raise ApiError(503, problem, headers=_CLOSE | {"Retry-After": "1"})
            try:
                async with asyncio.timeout(_HURRY_SECONDS / 2):
                    message = await receive()
            except TimeoutError:
                continue
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            body += (chunk := message.get("body", b""))
            self._open_body_bytes += len(chunk)
            if len(body) > limit:
                raise too_large(self._settings)
            if len(body) > _INLINE_BYTES and self._open_body_bytes > _OPEN_BODIES * limit:
                raise _busy(429, f"Requests of {_OPEN_BODIES} times --max-body-bytes in all")
            more = message.get("more_body", False)

    async def _checked(self, body: bytes) -> bytes:
        if len(body) < _INLINE_BYTES:
            check_body(body, self._settings)
        else:
            await asyncio.to_thread(check_body, body, self._settings)
        return body


def _busy(status: int, what: str) -> ApiError:
    message = f"{what} are open already. Try again shortly."
    return ApiError(status, message, code="overloaded", headers=_CLOSE | {"Retry-After": "1"})
