"""The request field by which a router joins a prefill server to a decode server."""

from typing import Any, Self

from pydantic import model_validator

from core.errors import InvalidRequestError
from core_api.errors import Json
from core_api.protocols.fields import RequestModel

_DECODER_FIELDS = ("min_tokens", "echo", "prompt_logprobs")
"""What a prefiller ignores, since only the decoder answers the client. vllm-router adds
`min_tokens` to every prefill, even where Core refuses it, and it would put a prefiller's prompt
logprobs in front of the decoder's."""


class RoutedRequest(RequestModel):
    """A request that may be one half of a disaggregated one."""

    stream: bool = False
    kv_transfer_params: Json | None = None

    def with_transfer(self, extra_args: Json | None = None) -> Json | None:
        """As in vLLM, the engine finds the field among the `extra_args`."""
        if self.kv_transfer_params is None:
            return extra_args
        return (extra_args or {}) | {"kv_transfer_params": self.kv_transfer_params}

    @model_validator(mode="before")
    @classmethod
    def _leave_the_answer_to_the_decoder(cls, body: Any) -> Any:
        if not (isinstance(body, dict) and _is_prefill(body.get("kv_transfer_params"))):
            return body
        kept = {name: value for name, value in body.items() if name not in _DECODER_FIELDS}
        return kept | {"store": False}

    @model_validator(mode="after")
    def _check_prefill_is_not_streamed(self) -> Self:
        if self.stream and _is_prefill(self.kv_transfer_params):
            message = (
                "A stream cannot return kv_transfer_params. With do_remote_decode, drop stream."
            )
            raise InvalidRequestError(message, "stream")
        return self


def _is_prefill(params: Any) -> bool:
    return isinstance(params, dict) and bool(params.get("do_remote_decode"))
