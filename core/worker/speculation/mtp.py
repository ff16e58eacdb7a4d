"""Drafters that continue from the target's hidden states, a token at a time."""

from abc import abstractmethod

from torch import Tensor

from core.layers import LMHead
from core.step.batch import Batch
from core.worker.speculation.drafter import DraftContext, Drafter
from core.worker.speculation.step import DraftStep


class HiddenStateDrafter(Drafter):
    """The base of MTP and EAGLE. At position t, `model(batch, hidden)` takes the state there and
    token t + 1, and returns a state that predicts token t + 2. Further drafts feed it that state.
    """

    shifted = True

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits, over the target's vocabulary, of those rows of the model's states."""

    def ingest(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self.model(batch, hidden)

    def propose(self, step: DraftStep, count: int) -> None:
        hidden = step.hidden
        for done in range(count):
            if done:
                hidden = step.run(self.model, step.batch(done - 1, shifted=True), hidden)
            step.sample(self.logits(hidden), done)


class MTPDrafter(HiddenStateDrafter):
    """Drafts with the target's own multi-token-prediction layer, and the target's head."""

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._target = context.target
        self.modules += (each for each in context.target.modules() if isinstance(each, LMHead))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.logits(hidden)
