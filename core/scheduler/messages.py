"""What goes into the scheduler and what comes out. Any of these may cross between processes."""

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


class Progress(Struct, frozen=True):
    """What an engine that has since stopped gave a request."""

    output: list[int] = []
    scored: int = 0
    """How many of the prompt's logprobs."""
    cached_tokens: int = -1


class Lexicon(Struct, frozen=True):
    """The tokens that grammars are matched against."""

    tokenizer: str
    """As tokenizer.json."""
    tokenizer_size: int
    size: int
    """The model's, which may differ from the tokenizer's."""
    eos_ids: list[int]


class NewRequest(Struct, frozen=True):
    """One choice of one prompt."""

    id: int
    prompt: list[int]
    sampling: Sampling
    priority: int = 0
    """Lower is more urgent."""
    salt: bytes = b""
    progress: Progress = Progress()
    grammar: str = ""
    """In llguidance's form, and known to compile."""
    lexicon: Lexicon | None = None
    """Megabytes long, so an engine is sent it with its first grammar only."""


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Update(Struct, array_like=True, omit_defaults=True, gc=False):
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


class Load(Struct, frozen=True, array_like=True):
    running: int = 0
    held_pages: int = 0
    preemptions: int = 0


class Admission(Struct, frozen=True):
    """A request takes a row of the executor, with the first `computed` tokens already cached."""

    row: int
    tokens: list[int]
    prompt_len: int
    computed: int
    pages: list[int]
    sampling: Sampling


class Scoring(Struct, frozen=True):
    """Asks for the logprobs of the prompt tokens that follow some of this step's tokens."""

    entry: int
    skip: int
    count: int
    """Which of the entry's tokens: `count` of them, after the first `skip`."""
    top: int


class Plan(Struct):
    """One step. An entry is a row with a token count; the executor knows the tokens themselves."""

    rows: list[int] = []
    counts: list[int] = []
    sampled: list[int] = []
    """The entries that reach the end of their sequence, and so draw a token."""
    longest: int = 0
    """No entry's tokens, new ones and drafts included, reach beyond this."""
    admissions: list[Admission] = []
    new_pages: list[tuple[int, int, int]] = []
    """Row, index in the row's page table, page."""
    scorings: list[Scoring] = []
    masks: dict[int, bytes] = {}
    """For the entries with a grammar, by their place in `sampled`: a bit for each allowed token."""


class StepResult(Struct):
    """By entry. An entry has as many tokens as the step gave it, which may be none."""

    tokens: dict[int, list[int]]
    logprobs: dict[int, list[TokenLogprobs]] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    drafted: dict[int, int] = {}
    """How many drafts were checked to get those tokens."""

    def add_details(self, update: Update, entry: int, kept: int) -> None:
        if entry in self.logprobs:
            update.logprobs = self.logprobs[entry][:kept]
        update.prompt_logprobs = self.prompt_logprobs.get(entry)
        if entry in self.drafted:
            update.drafted, update.accepted = self.drafted[entry], len(self.tokens[entry]) - 1
