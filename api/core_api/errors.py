"""HTTP errors, in OpenAI's and Anthropic's formats."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from core.errors import (
    ContextLengthError,
    CoreError,
    EngineDeadError,
    InvalidRequestError,
    printable,
    summarize,
)
from core.settings import explain
from core_api.request_record import current_request

log = logging.getLogger("core.api")

Json = dict[str, Any]

_MAX_MESSAGE_CHARS = 2000
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(CoreError):
    """An error with its HTTP status. The request's path decides which format it is sent in."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARS])
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def body(self, path: str) -> Json:
        return self.anthropic() if path.startswith("/v1/messages") else self.openai()

    def response(self, path: str) -> Response:
        # The message may quote a lone surrogate from the request. json escapes it; msgspec raises.
        return Response(json.dumps(self.body(path)), self.status, self.headers, "application/json")


class _PromptTooLongError(ApiError):
    """A `ContextLengthError`, with the code and the words that each protocol's clients look for."""

    def __init__(self, cause: ContextLengthError) -> None:
        super().__init__(400, str(cause), cause.param, "context_length_exceeded")
        self._message = f"prompt is too long: {cause.tokens} tokens > {cause.limit} maximum"

    def anthropic(self) -> Json:
        error = {"type": "invalid_request_error", "message": self._message}
        return {"type": "error", "error": error}


def retry_later(status: int, message: str, seconds: int) -> ApiError:
    return ApiError(status, message, headers={"Retry-After": str(seconds)})


def as_api_error(error: Exception) -> ApiError:
    """Map an exception to an HTTP error, and note that for the access log."""
    converted = _convert(error)
    if record := current_request.get():
        record.error = converted
    return converted


def _convert(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            return _validation_error(first, first["loc"][1:])
        case ValidationError():
            first = error.errors()[0]
            return _validation_error(first, first["loc"])
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case ContextLengthError():
            return _PromptTooLongError(error)
        case InvalidRequestError():
            return ApiError(400, str(error), error.param)
        case EngineDeadError():
            return ApiError(503, str(error))
        case OSError():  # the host is short of something, such as descriptors or memory
            log.error("A request failed with %s.", printable(summarize(error)))
            return retry_later(503, "The server's host failed on this request. Try again.", 1)
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def _validation_error(error: Any, location: tuple[Any, ...]) -> ApiError:
    if error["type"] == "json_invalid":
        problem = f"The body is not valid JSON: {error['ctx']['error']}, at {location[0]}."
        return ApiError(400, problem)
    if isinstance(cause := error.get("ctx", {}).get("error"), InvalidRequestError):
        return ApiError(400, str(cause), cause.param)
    if path := [str(step)[:100] for step in location]:
        return ApiError(400, f"{'.'.join(path)} {explain(error)}.", path[0])
    problem = "The body should be a JSON object, sent with Content-Type: application/json."
    return ApiError(400, problem)
