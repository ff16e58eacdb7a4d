import time
from enum import Enum, auto
from typing import TYPE_CHECKING

from core.messages import EngineRequest, FinishReason
from core.scheduler.sequence import CachedSequence, SharedPrompt
from core.step.images import two_way_span
from core.step.lookahead import uncommitted_drafts

if TYPE_CHECKING:
    from core.scheduler.grammar import GrammarMatcher


class Status(Enum):
    """Where a request is in its life."""

    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()  # it waits again once its last step has returned
    FINISHED = auto()


class Request:
    """The scheduler's record of a request. Its sequence holds the committed tokens only."""

    def __init__(
        self,
        new: EngineRequest,
        prompt: SharedPrompt,
        grammar: "GrammarMatcher | None",
    ) -> None:
        self.id = new.id
        self.grammar = grammar
        self.arrival_time, self.queue_time = time.monotonic(), 0.0
        self.sampling = new.sampling
        self.priority = new.priority
        self.adapter = new.adapter
        self.resumed = bool(new.resume.output)  # it was submitted again with earlier output
        self.awaits_resumption = self.resumed  # until its turn for admission first comes
        self._order = (new.priority, not self.resumed, new.id)
        self.prompt_len, self.images = len(new.prompt), prompt.images
        self.max_len = self.prompt_len + new.sampling.max_tokens
        output = list(new.resume.output)
        self.sequence = CachedSequence(prompt, output, self.prompt_len + len(output))
        self.status = Status.WAITING
        self.row = -1
        self.cached_tokens = new.resume.cached_tokens  # the prefix hit at its first admission
        self.prefill_len = 0  # how many tokens it had when last admitted
        self.scheduled_tokens = 0  # those that are cached, or will be by the steps in flight
        self.pending_outputs = 0  # steps in flight that sample for it, each at least one token
        self.steps_in_flight = 0
        # The first position whose logits are still needed, for the prompt's logprobs.
        wanted = new.sampling.prompt_logprobs is not None
        self.next_prompt_logprob = new.resume.num_prompt_logprobs if wanted else self.prompt_len - 1

    def __lt__(self, other: "Request") -> bool:
        """Whether it is more urgent: by priority, then if it is resumed, and then by arrival."""
        return self._order < other._order

    def tokens_to_reserve(self, lookahead: int) -> int:
        """How many tokens need pages, if every draft in flight is accepted and more are made."""
        pending = self.pending_outputs
        most = self.sequence.length + pending + uncommitted_drafts(lookahead, pending)
        return most if most < self.max_len else self.max_len

    @property
    def never_admitted(self) -> bool:
        """Whether it has yet to run, here or on an engine that had it before."""
        return self.cached_tokens < 0

    @property
    def prefill_left(self) -> int:
        """How many tokens of a running request's prefill are not scheduled yet."""
        return self.prefill_len - self.scheduled_tokens

    @property
    def smallest_chunk(self) -> int:
        """The fewest tokens that its next chunk may have: more than one for a two-way image."""
        span = self.images and two_way_span(self.images, self.scheduled_tokens + 1)
        return span.end - self.scheduled_tokens if span else 1

    def chunk_end(self, limit: int) -> int:
        """The last position up to `limit` at which a chunk of its prefill may end."""
        span = self.images and two_way_span(self.images, limit)
        return span.start if span else limit

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits nobody needs."""
        needs_logprobs = self.next_prompt_logprob < self.prompt_len - 1
        return self.next_prompt_logprob if needs_logprobs else self.sequence.length - 1

    def extend(self, tokens: list[int], computed: int) -> tuple[int, FinishReason | None]:
        """Commit tokens, up to the one that ends the request. Returns how many, and the reason."""
        sequence, count = self.sequence, 0
        for token in tokens:
            if self.grammar:
                self.grammar.advance([] if token in self.sampling.stop_token_ids else [token])
                if self.grammar.error:
                    return count, "error"
            sequence.output.append(token)
            sequence.length += 1
            count += 1
            if token in self.sampling.stop_token_ids:
                return count, "stop"
            if sequence.length == self.max_len:
                return count, "length"
        return count, "length" if computed == self.max_len else None  # max_tokens is 0
