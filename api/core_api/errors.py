"""Failures in OpenAI's shape, each with its status."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from core.errors import CoreError, EngineDeadError, InvalidRequestError
from core.settings import explain


class UnknownModelError(InvalidRequestError):
    def __init__(self, model: str, served: list[str]) -> None:
        names = ", ".join(served)
        super().__init__(f"The model {model[:200]!r} is not served here. Use {names}.", "model")


class PoisonError(CoreError):
    def __init__(self) -> None:
        super().__init__(
            "This request stopped the engine each time that it ran. The log has the cause."
        )


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message, param, code = 400, str(error), None, None
    if isinstance(error, RequestValidationError):
        message, param = _validation_problem(error.errors()[0])
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, UnknownModelError):
        status, param, code = 404, error.param, "model_not_found"
    elif isinstance(error, InvalidRequestError):
        param = error.param
    elif isinstance(error, EngineDeadError):
        status = 503
    elif isinstance(error, PoisonError):
        status = 500
    else:
        status, message = 500, "The server failed on this request. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _validation_problem(error: Any) -> tuple[str, str | None]:
    if error["type"] == "json_invalid":
        return f"The body is not valid JSON: {error['ctx']['error']}, at {error['loc'][1]}.", None
    path = [str(step) for step in error["loc"][1:]]
    if path:
        return f"{'.'.join(path)} {explain(error)}.", path[0]
    if isinstance(cause := error.get("ctx", {}).get("error"), InvalidRequestError):
        return str(cause), cause.param
    return "The body should be a JSON object, sent with Content-Type: application/json.", None


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    # The standard encoder, which escapes even half a surrogate pair quoted from the request.
    headers = getattr(error, "headers", None)
    if isinstance(error, PoisonError):
        headers = {"x-should-retry": "false"}  # which the official clients would, on any 500
    return Response(json.dumps(body), status, headers, media_type="application/json")


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (CoreError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
