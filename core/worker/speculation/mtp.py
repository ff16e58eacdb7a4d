import torch
from torch import nn

from core.layers import LMHead, Model
from core.worker.speculation.drafter import Drafter, DrafterInput


class MTPDrafter(Drafter):
    """Drafts with the model's own multi-token-prediction layer, which has a cache like any other.

    At position t it takes the hidden state there and token t + 1, and predicts token t + 2.
    """

    prior_acceptance = 0.7
    extra_hashed_tokens = 1

    def __init__(self, max_drafts: int, model: Model, layer: nn.Module) -> None:
        super().__init__(max_drafts)
        self._layer = layer
        self.modules = [layer, *(m for m in model.modules() if isinstance(m, LMHead))]

    def propose(self, step: DrafterInput, count: int) -> None:
        # The layer runs over the whole batch, prompts too, to keep its cache complete. What it
        # writes for a rejected draft is overwritten before anything reads it.
        hidden = self._layer(step.inputs.shifted(step.batch), step.hidden)
        if not (new := step.new_tokens):
            return
        hidden = hidden[new.hidden_indices]
        for done in range(count):
            position = new.positions + done
            if done:  # further drafts feed the layer its own output
                batch = step.inputs.single_tokens(new.host_rows, position - 1)
                step.graph_runner.prepare(batch)
                hidden = self._layer(step.inputs.shifted(batch), hidden)
            # The request's own noise and penalties make a draft likeliest to equal its sample.
            logits = step.graph_runner.model.logits(hidden).float()
            draft = step.sampler.sample(
                logits, new.host_rows, new.rows, position + 1, step.max_seq_len
            )
            counts = torch.full_like(draft, done + 1)
            step.table.write_drafts(new.rows, position, draft[:, None], counts)
