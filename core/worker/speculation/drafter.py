from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from core.worker.graph_runner import GraphRunner
from core.worker.input_builder import InputBuilder, SampledRequests
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler


@dataclass(frozen=True)
class DrafterInput:
    """A step whose tokens are sampled and in the request table, with the means to run more."""

    requests: SampledRequests
    hidden: Tensor
    """The states of the step's batch, from the drafter's own `layer` if it has one."""
    history: Tensor
    """The table's tokens, perhaps without columns that no request of this step reaches."""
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

    layer: nn.Module | None = None
    """A layer with a cache, which runs over every step's batch, prompts too. It is called with
    the tokens that follow the batch's, and the model's hidden states."""

    def __init__(self, max_drafts: int) -> None:
        self.max_drafts = max_drafts
        self.modules: list[nn.Module] = []
        """What runs once for each draft. With nothing here, drafting counts as free."""

    @property
    def counts(self) -> Sequence[int]:
        """The numbers of drafts that it may be asked for. Free drafts are always all made."""
        return range(1, self.max_drafts + 1) if self.modules else [self.max_drafts]

    @abstractmethod
    def propose(self, step: DrafterInput, count: int) -> None:
        """Write up to `count` drafts for each request, through `RequestTable.write_drafts`.

        It is captured as a graph, so it may not upload anything or read a tensor's value.
        """
