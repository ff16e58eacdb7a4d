import torch
from torch import nn

from core.layers import LMHead, Model
from core.worker.speculation.drafter import Drafter, DrafterInput


class MTPDrafter(Drafter):
    """Drafts with the model's own multi-token-prediction layer, which has a cache like any other.

    At position t it takes the hidden state there and token t + 1, and predicts token t + 2. What it
    caches for a rejected draft is overwritten before anything reads it.
    """

    prior_acceptance = 0.7
    extra_hashed_tokens = 1
    layer: nn.Module

    def __init__(self, max_drafts: int, model: Model, layer: nn.Module) -> None:
        super().__init__(max_drafts)
        self.layer = layer
        self.modules = [layer, *(m for m in model.modules() if isinstance(m, LMHead))]

    def propose(self, step: DrafterInput, count: int) -> None:
        rows, hidden = step.requests.rows, step.hidden[step.requests.last_accepted]
        computed = step.table.computed.clone()  # the passes below advance it, for this layer alone
        position = computed[rows]  # of the newest token, and then of each draft
        for done in range(count):
            if done:  # further drafts feed the layer its own output
                batch = step.inputs.next_tokens(rows, computed)
                step.inputs.shift(batch, rows)
                step.graph_runner.prepare(batch)
                hidden = self.layer(batch, hidden)
            # The request's own noise and processors make a draft likeliest to equal its sample.
            logits = step.graph_runner.model.logits(hidden).float()
            following = position + 1
            draft = step.sampler.sample(logits, rows, following, step.requests.parameters)
            step.table.write_drafts(
                rows, position, draft[:, None], torch.full_like(draft, done + 1)
            )
            position = following
