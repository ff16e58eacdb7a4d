"""Gives each request an id, and writes a line about it to the log when it ends."""

import logging
import re
import secrets
import time
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.errors import printable
from core_api.middleware import PROBE_PATHS
from core_api.request_record import RequestRecord, current_request

if TYPE_CHECKING:
    from core_api.tracing import Tracer

log = logging.getLogger("core.access")

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's and Anthropic's
_USABLE_ID = re.compile(rb"[!-~]{1,200}")


class AccessLogMiddleware:
    """ASGI middleware for request ids, the access log and traces. It sees no prompt or answer."""

    def __init__(self, app: ASGIApp, log_successes: bool, tracer: "Tracer | None") -> None:
        self._app, self._log_successes, self._tracer = app, log_successes, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        given = (headers.get(name.encode(), b"") for name in ID_HEADERS)
        usable = next(filter(_USABLE_ID.fullmatch, given), b"").decode()
        client = scope["client"][0] if scope.get("client") else ""
        request_id = usable or f"req_{secrets.token_hex(12)}"
        record = RequestRecord(request_id, scope["method"], scope["path"][:200], client)
        current_request.set(record)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name.encode(), request_id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            is_routine = record.path == "/metrics" or record.path.startswith("/ui/")
            is_silent = record.path in PROBE_PATHS or (is_routine and not record.error)
            if not is_silent and (self._log_successes or record.error):
                _log(record)
            if self._tracer and record.method == "POST":
                self._tracer.export(record, headers)


def _log(record: RequestRecord) -> None:
    fields: dict[str, object] = {
        "request_id": record.id,
        "client": record.client,
        "seconds": round(time.monotonic() - record.began, 3),
    }
    if generation := record.generation:
        fields |= {
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "output_tokens": generation.generated,
            "finished": generation.finished,
        }
    if error := record.error:  # not its message, which may quote the request
        fields |= {"error": error.code or error.status, "param": error.param and error.param[:100]}
    fields = {name: value for name, value in fields.items() if value is not None}
    details = " ".join(f"{name}={value}" for name, value in fields.items())
    fields |= {"method": record.method, "path": record.path, "status": record.status}
    line = printable(f"{record.method} {record.path} {record.status} {details}")
    log.info("%s", line, extra={"fields": fields})
