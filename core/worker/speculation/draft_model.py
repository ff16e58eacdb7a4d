from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from core.layers import CachingLayer, Embedding
from core.layers.caching import cache_group
from core.layers.drafting import IMPOSSIBLE
from core.step.batch import Batch
from core.step.cache_group import CacheGroup
from core.worker.speculation.drafter import DraftContext, Drafter
from core.worker.speculation.step import DraftStep


class DraftModelDrafter(Drafter):
    """Drafts with a smaller language model that has the target's tokenizer.

    The two may pad their vocabularies to different sizes.
    """

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        layers = list(self.model.modules())
        groups = {cache_group(each) for each in layers if isinstance(each, CachingLayer)}
        self.lazy = groups == {CacheGroup()}  # a window or a state cannot be filled in afterwards
        self._vocabulary = context.vocabulary
        self._known = next(each.vocabulary for each in layers if isinstance(each, Embedding))

    def ingest(self, batch: Batch, hidden: Tensor) -> None:
        # The target's embeddings of images do not fit this model, which sees their placeholders.
        self._forward(replace(batch, images=None) if batch.images else batch)

    def propose(self, step: DraftStep, count: int) -> None:
        # Without `ingest`, the cache lacks the last of the previous drafts, which may have been
        # accepted. So the first pass begins one token before the newest.
        batch = step.batch(-1, 2) if self.lazy else step.batch(0)
        for done in range(count):
            step.sample(step.run(self._next_logits, step.batch(done) if done else batch), done)

    def _forward(self, batch: Batch) -> Tensor:
        if self._known < self._vocabulary:
            batch.token_ids.clamp_(max=self._known - 1)
        return self.model(batch)

    def _next_logits(self, batch: Batch) -> Tensor:
        width = len(batch.slots) // len(batch.rows)
        logits = self.model.logits(self._forward(batch)[width - 1 :: width].contiguous())
        missing = self._vocabulary - logits.shape[1]
        return pad(logits.float(), (0, missing), value=IMPOSSIBLE) if missing else logits
