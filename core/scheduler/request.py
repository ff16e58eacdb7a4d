import time
from enum import Enum, auto
from typing import TYPE_CHECKING

from core.messages import EngineRequest, FinishReason
from core.scheduler.cache_manager import Sequence

if TYPE_CHECKING:
    from core.scheduler.grammar import GrammarMatcher


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()  # it waits again once its last step has returned
    FINISHED = auto()


class Request:
    """The scheduler's view of a request. Its tokens are the committed ones only."""

    def __init__(self, new: EngineRequest, arrival: int, guide: "GrammarMatcher | None") -> None:
        self.id = new.id
        self.guide = guide
        self.arrived, self.queued = time.monotonic(), 0.0
        self.sampling = new.sampling
        self.priority = new.priority
        self.rank = (new.priority, arrival)
        self.prompt_len = len(new.prompt)
        self.end = self.prompt_len + new.sampling.max_tokens
        self.sequence = Sequence([*new.prompt, *new.progress.output], new.salt)
        self.state = State.WAITING
        self.row = -1
        self.cached_tokens = new.progress.cached_tokens  # the prefix hit at its first admission
        self.prefill_len = 0  # how many tokens it had when last admitted
        self.planned = 0  # tokens that are cached, or surely will be by the steps in flight
        self.drawing = 0  # steps in flight that sample for it, each at least one token
        self.steps_in_flight = 0
        # The first position whose logits are still needed, to score the prompt token after it.
        scores = new.sampling.prompt_logprobs is not None
        self.unscored = new.progress.scored if scores else self.prompt_len - 1

    def __lt__(self, other: "Request") -> bool:
        return self.rank < other.rank

    def reach(self, lookahead: int) -> int:
        """How many tokens need pages, if every draft in flight is accepted and more are made."""
        most = len(self.sequence.tokens) + self.drawing + lookahead * (self.drawing + 2)
        return most if most < self.end else self.end

    @property
    def reusable(self) -> int:
        """Tokens that may come from the cache: those whose logits nobody needs."""
        scoring = self.unscored < self.prompt_len - 1
        return self.unscored if scoring else len(self.sequence.tokens) - 1

    def extend(self, tokens: list[int], computed: int) -> tuple[int, FinishReason | None]:
        """Commit tokens, up to the one that ends the request. Returns how many, and the reason."""
        if self.guide and tokens:
            self.guide.advance([t for t in tokens if t not in self.sampling.stop_token_ids])
            if self.guide.fault:
                return 0, "error"
        own, count = self.sequence.tokens, 0
        for token in tokens:
            own.append(token)
            count += 1
            if token in self.sampling.stop_token_ids:
                return count, "stop"
            if len(own) == self.end:
                return count, "length"
        return count, "length" if computed == self.end else None  # max_tokens is 0
