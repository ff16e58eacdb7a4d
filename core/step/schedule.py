"""The scheduler's output for one step, and the result that it gets back. Imports no torch."""

from msgspec import Struct

from core.messages import EngineOutput, Sampling, TokenLogprobs

NULL_PAGE = 0
"""The page that is never handed out. The padding of a captured step writes here."""


class Admission(Struct, frozen=True):
    """A request takes a row of the executor, with the first `computed` tokens already cached."""

    row: int
    tokens: list[int]
    prompt_len: int
    computed: int
    pages: list[int]
    sampling: Sampling


class PromptLogprobsSpan(Struct, frozen=True):
    """Asks for the logprobs of the prompt tokens that follow some of this step's tokens."""

    entry: int
    skip: int
    count: int
    """Which of the entry's tokens: `count` of them, after the first `skip`."""
    top: int


class SchedulerOutput(Struct):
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
    scorings: list[PromptLogprobsSpan] = []
    masks: dict[int, bytes] = {}
    """For the entries with a grammar, by their place in `sampled`: a bit for each allowed token."""


class StepResult(Struct):
    """By entry. An entry has as many tokens as the step gave it, which may be none."""

    tokens: dict[int, list[int]]
    logprobs: dict[int, list[TokenLogprobs]] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    drafted: dict[int, int] = {}
    """How many drafts were checked to get those tokens."""

    def add_details(self, update: EngineOutput, entry: int, kept: int) -> None:
        if entry in self.logprobs:
            update.logprobs = self.logprobs[entry][:kept]
        update.prompt_logprobs = self.prompt_logprobs.get(entry)
        if entry in self.drafted:
            update.drafted, update.accepted = self.drafted[entry], len(self.tokens[entry]) - 1
