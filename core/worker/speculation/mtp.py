from dataclasses import replace

import torch
from torch import nn

from core.layers import LMHead, Model
from core.worker.speculation.drafter import Drafter, Step


class MTPDrafter(Drafter):
    """Runs the model's own multi-token-prediction layer, which has a cache like any other.

    At position t it takes the hidden state there and token t + 1, and predicts token t + 2.
    """

    prior = 0.7
    overhang = 1

    def __init__(self, most: int, model: Model, layer: nn.Module) -> None:
        super().__init__(most)
        self._layer = layer
        self.modules = [layer, *(m for m in model.modules() if isinstance(m, LMHead))]

    def propose(self, step: Step, count: int) -> None:
        # Over the whole batch, prompts too, to keep its cache complete. What it writes for a
        # rejected draft is written over before anything reads it.
        following = step.rows.tokens_after(step.batch)
        hidden = self._layer(replace(step.batch, token_ids=following), step.hidden)
        if not (new := step.sampled):
            return
        hidden = hidden[new.source]
        for done in range(count):
            position = new.newest + done
            if done:  # further drafts feed the layer its own output
                batch = step.rows.single_tokens(new.rows, position - 1)
                step.runner.prepare(batch)
                hidden = self._layer(
                    replace(batch, token_ids=step.rows.tokens_after(batch)), hidden
                )
            # The request's own noise and penalties make a draft likeliest to equal its sample.
            logits = step.runner.model.logits(hidden).float()
            draft = step.sampler.sample(logits, new.host_rows, new.rows, position + 1, step.history)
            step.rows.offer(new.rows, position, draft[:, None], torch.full_like(draft, done + 1))
