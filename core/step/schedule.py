"""The scheduler's output for one step, and the result that it gets back. Imports no torch.

A *row* is a request's place in the model runner's request table, which it keeps while it runs. An
*index* is its place in one step's batch.
"""

from msgspec import Struct

from core.messages import EngineOutput, ImageSpan, Sampling, TokenLogprobs

NULL_PAGE = 0
"""The page that is never handed out. The padding of a captured step writes here."""

GRAMMAR = "grammar"
"""The name of the logits processor that applies `GrammarMasks`."""


class Admission(Struct, frozen=True):
    """A request that starts to run in this step, with all that its row needs."""

    row: int
    tokens: list[int]
    prompt_len: int
    computed: int
    """How many of its tokens are already cached."""
    pages: list[list[int]]
    """Its row of each cache group's page table."""
    sampling: Sampling
    adapter: tuple[int, str] | None = None
    """Its LoRA adapter's slot, and the digest of the adapter that this slot is to hold."""
    images: list[ImageSpan] = []


class PromptLogprobsSpan(Struct, frozen=True):
    """A run of one request's scheduled tokens whose logits score the prompt tokens after them."""

    index: int
    skip: int
    count: int
    """The run is `count` of the request's tokens in this step, after the first `skip`."""
    top: int
    """How many alternatives to return for each."""


class SchedulerOutput(Struct):
    """What to run in one step. Only admissions carry tokens: the others' are on the device."""

    rows: list[int] = []
    token_counts: list[int] = []
    sampled: list[int] = []
    """The indices of the requests that sample a token: decodes, and last prefill chunks."""
    max_seq_len: int = 0
    """No request's tokens, new ones and drafts included, reach beyond this."""
    admissions: list[Admission] = []
    new_pages: list[tuple[int, int, int, int]] = []
    """Each is a cache group's number, a row, a column of its page table, and the page."""
    prompt_logprobs: list[PromptLogprobsSpan] = []
    guided: list[int] = []
    """The requests with a grammar, by their index in `sampled`. Their masks follow separately."""
    top_logprobs: dict[int, int] = {}
    """For the requests that want logprobs, by their index in `sampled`: how many alternatives."""
    image_chunks: list[tuple[int, int]] = []
    """The requests that run tokens of images: each one's index, and its chunk's first position."""


class GrammarMasks(Struct, frozen=True, tag=True):
    """The tokens that a step's grammars allow, as a bit for each token."""

    masks: dict[int, list[bytes]]
    """By a request's index in `sampled`: the mask after its newest token, and the one after each
    of its drafts, as far as the grammar allows those."""


class StepResult(Struct):
    """What a step produced, by each request's index. A request that did not sample is absent."""

    tokens: dict[int, list[int]]
    logprobs: dict[int, list[TokenLogprobs]] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    drafted: dict[int, int] = {}
    """How many drafts were verified to get those tokens."""
    guided_drafts: dict[int, list[int]] = {}
    """For the requests with a grammar: the drafts that their next step may verify."""
    pooled: list[bytes] = []
    """From a pooling model: each request's vector so far, in fp32."""

    @property
    def has_details(self) -> bool:
        """Whether it holds more than tokens."""
        scores = self.logprobs or self.prompt_logprobs or self.pooled
        return bool(scores or self.drafted or self.guided_drafts)

    def add_details(self, output: EngineOutput, index: int, kept: int) -> None:
        """Copy a request's logprobs, vector and draft counts to its output of `kept` tokens."""
        if index in self.logprobs:
            output.logprobs = self.logprobs[index][:kept]
        output.prompt_logprobs = self.prompt_logprobs.get(index)
        if self.pooled:
            output.pooled = self.pooled[index]
        if index in self.drafted:
            output.drafted, output.accepted = self.drafted[index], len(self.tokens[index]) - 1
