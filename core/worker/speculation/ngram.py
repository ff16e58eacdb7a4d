from core import ops
from core.layers import Context
from core.settings.speculation import SpeculativeConfig
from core.worker.speculation.drafter import Drafter, DrafterInput


class NgramDrafter(Drafter):
    """Drafts by prompt lookup: it copies what followed an earlier match of the last n tokens."""

    prior_acceptance = 0.2

    def __init__(self, config: SpeculativeConfig, context: Context) -> None:
        super().__init__(config.num_speculative_tokens)
        spec = ops.LookupSpec("int32", *config.match_lengths, self.max_drafts)
        self._site = context.site(ops.lookup, spec)

    def propose(self, step: DrafterInput, count: int) -> None:
        if new := step.new_tokens:
            history = step.table.tokens[:, : step.max_seq_len]
            drafts, counts = self._site.run(history, new.rows, new.positions, self._site.spec)
            step.table.write_drafts(new.rows, new.positions, drafts, counts)
