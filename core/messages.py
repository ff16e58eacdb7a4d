"""The requests that the front end sends to an engine, and the outputs that come back."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "error"]


class Sampling(Struct, frozen=True):
    """One choice's sampling parameters, validated and with every default filled in."""

    max_tokens: int
    key: int = 0
    """With a position, this decides the noise."""
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class ResumeState(Struct, frozen=True):
    """What an engine that has since stopped gave a request."""

    output: list[int] = []
    scored: int = 0
    """How many of the prompt's logprobs."""
    cached_tokens: int = -1


class GrammarVocabulary(Struct, frozen=True):
    """The tokens that grammars are matched against."""

    tokenizer: str
    """As tokenizer.json."""
    tokenizer_size: int
    size: int
    """The model's, which may differ from the tokenizer's."""
    eos_ids: list[int]


class EngineRequest(Struct, frozen=True):
    """One choice of one prompt."""

    id: int
    prompt: list[int]
    sampling: Sampling
    priority: int = 0
    """Lower is more urgent."""
    salt: bytes = b""
    progress: ResumeState = ResumeState()
    grammar: str = ""
    """In llguidance's form, and known to compile."""
    lexicon: GrammarVocabulary | None = None
    """Megabytes long, so an engine is sent it with its first grammar only."""


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class EngineOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to a request."""

    id: int
    tokens: list[int]
    cached_tokens: int = 0
    queued: float = 0
    """Seconds that it waited before it first ran."""
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    drafted: int = 0
    accepted: int = 0
    fault: str | None = None
    """With the reason "error": what is wrong with its grammar, if that is the cause."""


class SchedulerStats(Struct, frozen=True, array_like=True):
    running: int = 0
    held_pages: int = 0
    preemptions: int = 0
