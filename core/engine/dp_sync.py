"""With DP attention every lane plans for itself, but all meet in each layer of experts. So they
take every step together, at one size, and a lane with nothing to do runs padding."""

import torch
from msgspec.structs import replace

from core import ops
from core.parallel import Group
from core.step.schedule import SchedulerOutput
from core.worker.messages import DPBatchSize, WorkerInput


class DPSync:
    def __init__(self, hosts: Group) -> None:
        self._hosts = hosts
        self._wakes = 0
        self.active = False

    def wake(self) -> None:
        """Every lane is woken equally often, though not at the same moment."""
        self._wakes += 1
        self.active = True

    def agree(self, job: WorkerInput | None, busy: bool) -> WorkerInput | None:
        job = job or WorkerInput(SchedulerOutput(), {}, checked=1 << 20)
        plan = job.plan
        own = [busy, self._wakes, sum(plan.counts), len(plan.counts), len(plan.sampled)]
        gathered = ops.all_gather(torch.tensor([*own, job.checked, job.proposed]), self._hosts)
        working, wakes, tokens, requests, sampled, checked, proposed = gathered.T.tolist()
        # A lane that slept on a wake that another has yet to see would leave it waiting here.
        self.active = any(working) or min(wakes) < max(wakes)
        if not any(tokens):
            return None
        common = DPBatchSize(max(tokens), decoding=tokens == requests, sampled=max(sampled))
        depth = min(checked) if common.decoding else 0
        return replace(job, checked=depth, proposed=max(proposed), common=common)
