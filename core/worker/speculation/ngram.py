from core import ops
from core.layers import Context
from core.settings.speculation import SpeculativeConfig
from core.worker.speculation.drafter import Drafter, Step


class NgramDrafter(Drafter):
    """Guesses that the text goes on as it did the last time that it ended this way."""

    prior = 0.2

    def __init__(self, config: SpeculativeConfig, context: Context) -> None:
        super().__init__(config.num_speculative_tokens)
        self._site = context.site(
            ops.lookup, ops.LookupSpec("int32", *config.match_lengths, self.most)
        )

    def propose(self, step: Step, count: int) -> None:
        if new := step.sampled:
            drafts, offered = self._site.run(step.history, new.rows, new.newest, self._site.spec)
            step.rows.offer(new.rows, new.newest, drafts, offered)
