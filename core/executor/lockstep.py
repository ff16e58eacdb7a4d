"""With DP attention every lane plans for itself, but all meet in each layer of experts. So they
take every step together, at one size, and a lane with nothing to do runs padding."""

import torch
from msgspec.structs import replace

from core import ops
from core.executor.results import Common, Job
from core.parallel import Group
from core.scheduler.messages import Plan


class Lockstep:
    def __init__(self, hosts: Group) -> None:
        self._hosts = hosts
        self._wakes = 0
        self.active = False

    def wake(self) -> None:
        """Every lane is woken equally often, though not at the same moment."""
        self._wakes += 1
        self.active = True

    def agree(self, job: Job | None, busy: bool) -> Job | None:
        job = job or Job(Plan(), {}, checked=1 << 20)
        plan = job.plan
        own = [busy, self._wakes, sum(plan.counts), len(plan.counts), len(plan.sampled)]
        gathered = ops.all_gather(torch.tensor([*own, job.checked, job.proposed]), self._hosts)
        working, wakes, tokens, requests, sampled, checked, proposed = gathered.T.tolist()
        # A lane that slept on a wake that another has yet to see would leave it waiting here.
        self.active = any(working) or min(wakes) < max(wakes)
        if not any(tokens):
            return None
        common = Common(max(tokens), decoding=tokens == requests, sampled=max(sampled))
        depth = min(checked) if common.decoding else 0
        return replace(job, checked=depth, proposed=max(proposed), common=common)
