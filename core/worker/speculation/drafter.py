from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from core.step.batch import Batch
from core.worker.graph_runner import GraphRunner
from core.worker.input_builder import InputBuilder
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler


@dataclass(frozen=True)
class NewTokens:
    """The requests that sampled in a step, each with its newest token."""

    host_rows: list[int]
    rows: Tensor
    positions: Tensor
    hidden_indices: Tensor
    """Which of the batch's tokens each was predicted from."""


@dataclass(frozen=True)
class DrafterInput:
    """A step whose tokens are sampled and in the request table, with the means to run more."""

    batch: Batch
    hidden: Tensor
    max_seq_len: int
    """No request of this step reaches beyond so many tokens."""
    new_tokens: NewTokens | None
    table: RequestTable
    inputs: InputBuilder
    graph_runner: GraphRunner
    sampler: Sampler


class Drafter(ABC):
    """Guesses the tokens that follow each request's newest."""

    prior_acceptance: float
    """The share of drafts to expect to be accepted, before any have been verified."""

    extra_hashed_tokens = 0
    """How many tokens beyond its own a position's cache entry depends on."""

    def __init__(self, max_drafts: int) -> None:
        self.max_drafts = max_drafts
        self.modules: list[nn.Module] = []
        """What runs once for each draft. With nothing here, drafting counts as free."""

    @abstractmethod
    def propose(self, step: DrafterInput, count: int) -> None:
        """Write up to `count` drafts for each request, through `RequestTable.write_drafts`.

        It is called after every step, on the device's stream.
        """
