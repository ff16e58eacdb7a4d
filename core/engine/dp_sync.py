import torch
from msgspec.structs import replace

from core import ops
from core.parallel import Group
from core.step.schedule import SchedulerOutput
from core.worker.messages import DPBatchSize, WorkerInput

_ANY_DRAFTS = 1 << 20  # an idle rank sets no limit on how many drafts the others verify


class DPSync:
    """Keeps the ranks of DP attention in step.

    Each schedules its own requests, but all meet in every layer of experts. So they take every
    step together and at one size, and a rank with nothing to do runs padding.
    """

    def __init__(self, host_group: Group) -> None:
        self._host_group = host_group
        self._wakes = 0
        self.active = False
        """Whether any rank may have work. While it is False, no rank steps."""

    def wake(self) -> None:
        """Note that requests have arrived. Every rank is woken equally often, but not at once."""
        self._wakes += 1
        self.active = True

    def agree(self, step: WorkerInput | None, busy: bool) -> WorkerInput | None:
        """This rank's step at the common size, or None if no rank has one."""
        step = step or WorkerInput(SchedulerOutput(), drafts_to_verify=_ANY_DRAFTS)
        counts, sampled = step.scheduled.token_counts, step.scheduled.sampled
        own = [busy, self._wakes, sum(counts), len(counts), len(sampled)]
        own += [step.drafts_to_verify, step.drafts_to_propose]
        gathered = ops.all_gather(torch.tensor(own), self._host_group)
        working, wakes, tokens, requests, samples, to_verify, to_propose = gathered.T.tolist()
        # All stay active until all have seen the same wakes. Otherwise the rank that sees one late
        # would wait here for ranks that have gone to sleep.
        self.active = any(working) or min(wakes) < max(wakes)
        if not any(tokens):
            return None
        size = DPBatchSize(max(tokens), decoding=tokens == requests, sampled=max(samples))
        drafts = min(to_verify) if size.decoding else 0
        return replace(
            step, drafts_to_verify=drafts, drafts_to_propose=max(to_propose), dp_size=size
        )
