"""The interface of a speculative-decoding method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from core.layers import Context, Model
from core.settings.speculation import SpeculativeConfig
from core.step.batch import Batch
from core.worker.speculation.step import DraftStep


@dataclass(frozen=True)
class DraftContext:
    """What a drafter is built from. No weights are loaded yet."""

    config: SpeculativeConfig
    target: Model
    """The model that is served."""
    vocabulary: int
    """The width of the target's logits."""
    model: Any
    """The model of the drafter's own checkpoint, or the target's MTP layer, or None."""
    layers: Context
    """The target's context, in which a drafter declares the ops that it runs itself."""


class Drafter(ABC):
    """A method of speculative decoding, which guesses the tokens after each request's newest.

    Both `ingest` and `propose` are captured as graphs, so they may not upload anything or read a
    tensor's value.
    """

    prior_acceptance = 0.7
    """The share of drafts to expect to be accepted, before any have been verified."""

    shifted = False
    """Whether `ingest` is given, at each position, the token that follows it."""

    lazy = False
    """Whether it may sit steps out, and fill its cache later. See `DraftBacklog`."""

    def __init__(self, context: DraftContext) -> None:
        """Raises StartupError if the drafter does not suit the target or the settings."""
        self.max_drafts: int = context.config.num_speculative_tokens
        self.model: Any = context.model
        self.modules: list[nn.Module] = [] if context.model is None else [context.model]
        """What each pass runs, its own model first. With nothing here, drafting counts as free."""

    @property
    def counts(self) -> Sequence[int]:
        """The numbers of drafts that it may be asked for, ascending. Free drafts are all made."""
        return range(1, self.max_drafts + 1) if self.modules else [self.max_drafts]

    @property
    def has_cache(self) -> bool:
        return type(self).ingest is not Drafter.ingest

    @property
    def extra_hashed_tokens(self) -> int:
        """How many tokens beyond its own a position's cache entry depends on."""
        return int(self.shifted)

    def passes(self, count: int) -> Sequence[int]:
        """The tokens that a request has in each pass for `count` drafts, to estimate the cost."""
        return [1] * count

    def ingest(self, batch: Batch, hidden: Tensor) -> Tensor | None:
        """Fill the drafter's cache for a step's batch, which has prompts and drafts too.

        `hidden` is the target's output. The result, a row for each token, becomes the source of
        `DraftStep.hidden`. What is cached for a rejected draft is overwritten before it is read.
        """
        return hidden

    @abstractmethod
    def propose(self, step: DraftStep, count: int) -> None:
        """Give each request up to `count` drafts, with `step.sample` or `step.write`."""
