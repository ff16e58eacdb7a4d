"""The request field by which a router joins a prefill server to a decode server."""

from typing import Self

from pydantic import model_validator

from core.errors import InvalidRequestError
from core_api.errors import Json
from core_api.protocols.fields import RequestModel


class RoutedRequest(RequestModel):
    """A request that may be one half of a disaggregated one."""

    stream: bool = False
    kv_transfer_params: Json | None = None

    def with_transfer(self, extra_args: Json | None = None) -> Json | None:
        """As in vLLM, the engine finds the field among the `extra_args`."""
        if self.kv_transfer_params is None:
            return extra_args
        return (extra_args or {}) | {"kv_transfer_params": self.kv_transfer_params}

    @model_validator(mode="after")
    def _check_prefill_is_not_streamed(self) -> Self:
        if self.stream and (self.kv_transfer_params or {}).get("do_remote_decode"):
            message = (
                "A stream cannot return kv_transfer_params. With do_remote_decode, drop stream."
            )
            raise InvalidRequestError(message, "stream")
        return self
