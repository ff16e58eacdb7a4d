from dataclasses import dataclass

from core.messages import FinishReason


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str


Logprobs = dict[int, Logprob]
"""One position, by token id: the token that is there, and then the likeliest ones."""


@dataclass(slots=True)
class CompletionOutput:
    """One choice. In a stream, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The stop string or stop token id that ended it. None for the model's own end of text.
    With the reason "error": why its grammar could not go on, or None if it crashed the engine."""


@dataclass(slots=True)
class RequestOutput:
    """The choices of one prompt. In a stream, only those that have something new."""

    request_id: str
    prompt_index: int
    """Which of the call's prompts this is."""
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    """One per prompt token. The first is None, since nothing predicts it."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    num_drafted_tokens: int
    num_accepted_tokens: int
    """With speculation: the drafts checked so far, over all choices, and those that were right."""
    finished: bool
