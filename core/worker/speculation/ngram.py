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
        rows = step.requests.rows
        newest = step.table.computed[rows]
        drafts, counts = self._site.run(step.history, rows, newest, self._site.spec)
        step.table.write_drafts(rows, newest, drafts, counts)
