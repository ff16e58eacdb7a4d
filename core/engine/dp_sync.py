import torch
from msgspec.structs import replace

from core import ops
from core.parallel import Group
from core.step.schedule import SchedulerOutput
from core.worker.messages import PaddedSize, WorkerInput

_ANY_DRAFTS = 1 << 20  # an idle rank sets no limit on how many drafts the others verify


class DPSync:
    """Keeps the ranks of DP attention in step.

    Each schedules its own requests, but every MoE layer is a collective over all of them. So they
    take every step together, and an idle rank runs padding. If all decode, they are padded to one
    size, which has a graph. Otherwise each runs only its own tokens.
    """

    def __init__(self, host_group: Group) -> None:
        self._host_group = host_group
        self._wakes = 0
        self.active = False
        """Whether any rank may have work. While it is False, no rank steps."""
        self.caught_up = True
        """Whether every rank had seen the same messages, at the last step."""

    def wake(self) -> None:
        """Count an `Add` or a `Call`. Every rank gets each one, though not at the same time."""
        self._wakes += 1
        self.active, self.caught_up = True, False

    def sync_step_size(self, step: WorkerInput | None, has_requests: bool) -> WorkerInput | None:
        """This rank's step with its padding, or None if no rank has one."""
        step = step or WorkerInput(SchedulerOutput(), drafts_to_verify=_ANY_DRAFTS)
        counts, sampled = step.scheduled.token_counts, step.scheduled.sampled
        rows = 0 if step.scheduled.image_chunks else len(counts)  # an image's token is no decode
        own = [has_requests, self._wakes, sum(counts), rows, len(sampled)]
        own += [step.drafts_to_verify, step.drafts_to_propose]
        gathered = ops.all_gather(torch.tensor(own), self._host_group)
        working, wakes, tokens, requests, samples, to_verify, to_propose = gathered.T.tolist()
        # All stay active until all have seen the same wakes. Otherwise the rank that sees one late
        # would wait here for ranks that have gone to sleep.
        self.caught_up = min(wakes) == max(wakes)
        self.active = any(working) or not self.caught_up
        if not any(tokens):
            return None
        decoding = tokens == requests
        size = PaddedSize(max(tokens) if decoding else max(1, sum(counts)), decoding, max(samples))
        drafts = min(to_verify) if size.decoding else 0
        return replace(
            step, drafts_to_verify=drafts, drafts_to_propose=max(to_propose), padded_size=size
        )
