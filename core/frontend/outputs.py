"""What `LLM` and `AsyncLLM` return. The names follow vLLM's."""

from dataclasses import dataclass
from typing import Any

from core.messages import FinishReason


@dataclass(slots=True)
class Logprob:
    """A token's log probability at one position."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str


Logprobs = dict[int, Logprob]
"""The logprobs at one position, by token id: first the actual token, then the likeliest ones."""


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's choices. In a stream, `text`, `token_ids` and `logprobs` are deltas."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The stop string or stop token id that ended the choice, or None for an end-of-text token. If
    the finish reason is "error", it says why the grammar failed, or is None if the request crashed
    the engine."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The output for one prompt. In a stream, it holds only the choices that have new output."""

    request_id: str
    prompt_index: int
    """The prompt's position among those passed to `generate`."""
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    """One per prompt token. The first is None, since nothing predicts it."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    num_drafted_tokens: int
    """With speculation: the draft tokens verified so far, over all choices."""
    num_accepted_tokens: int
    """How many of those were accepted."""
    finished: bool
    kv_transfer_params: dict[str, Any] | None = None
    """From a prefill server, once the first choice has finished: what to give the decode server."""
