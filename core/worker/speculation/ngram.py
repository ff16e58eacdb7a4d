from core import ops
from core.worker.speculation.drafter import DraftContext, Drafter
from core.worker.speculation.step import DraftStep


class NgramDrafter(Drafter):
    """Drafts by prompt lookup: it copies what followed an earlier match of the last n tokens."""

    prior_acceptance = 0.2

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        spec = ops.LookupSpec("int32", *context.config.match_lengths, self.max_drafts)
        self._site = context.layers.site(ops.lookup, spec)

    def propose(self, step: DraftStep, count: int) -> None:
        step.write(*self._site.run(step.history, step.rows, step.newest, self._site.spec))
