"""What the access log and traces know of the HTTP request that is being handled."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from core import SamplingParams
    from core_api.errors import ApiError
    from core_api.generation import OutputStream
    from core_api.pooled import PooledOutputs


@dataclass
class RequestRecord:
    """One HTTP request's id and outcome, filled in by whichever code learns each part."""

    id: str
    method: str
    path: str
    client: str
    began: float = field(default_factory=time.monotonic)
    status: int = 499
    """It stays at nginx's 499 if the client hangs up before there is a response."""
    error: "ApiError | None" = None
    params: "SamplingParams | None" = None
    generation: "OutputStream | PooledOutputs | None" = None


current_request: ContextVar[RequestRecord | None] = ContextVar("current_request", default=None)
