"""The trials that take all the tensor-parallel ranks.

Each rank starts a trial process, and those form a process group of their own. So a kernel that
crashes or hangs among real ranks costs only itself, as in any other trial.
"""

import socket
import time
from contextlib import closing, suppress

from core.engine.rendezvous import Rendezvous
from core.ipc import heartbeat
from core.ipc.process import Child
from core.kernels.messages import TrialGroup, Verdict
from core.kernels.selection import GroupVerdicts, fitting_kernels
from core.kernels.trials import TrialRunner
from core.ops import Site
from core.platforms import Platform
from core.plugins import Kernel, Registry

_POLL_SECONDS = 0.2


def try_on_all_ranks(
    rendezvous: Rendezvous, sites: list[Site], registry: Registry, platform: Platform
) -> GroupVerdicts:
    """Judge each kernel that fits a site of an `all_ranks` op. Every rank of a stage calls this."""
    verdicts, groups = {}, rendezvous.layout.groups(rendezvous.rank)
    for site in (site for site in sites if site.op.all_ranks):
        fitting = {kernel.name: kernel for kernel in fitting_kernels(site, registry, platform)}
        own = [f"{socket.gethostname()} {platform.place.index}", *fitting]
        everyone = rendezvous.gather(f"kernels for {site.name}", own, own_stage=True)
        devices = tuple(each[0] for each in everyone)
        for name, kernel in fitting.items():
            if not all(name in each for each in everyone):
                verdicts[kernel, site] = Verdict("some ranks cannot run it")
                continue
            key = f"trial of {name} for {site.name} in stage {groups.stages.rank}"
            group = TrialGroup(groups.tensor.rank, devices, key, *rendezvous.endpoints)
            with heartbeat.excused(), closing(_GroupTrial(platform, rendezvous, group)) as trial:
                verdicts[kernel, site] = trial.judge_together(kernel, site)
    return verdicts


class _GroupTrial(TrialRunner):
    """One rank's part in the trial of one kernel."""

    def __init__(self, platform: Platform, rendezvous: Rendezvous, group: TrialGroup) -> None:
        super().__init__(platform, group)
        self._rendezvous, self._key = rendezvous, group.key

    def judge_together(self, kernel: Kernel, site: Site) -> Verdict:
        """All ranks run the trial, unless all remember its verdict."""
        request, rendezvous = self._trial_request(kernel, site, timed=False), self._rendezvous
        known = self._cache.get(request)
        if all(rendezvous.gather(f"{self._key} known", bool(known), own_stage=True)) and known:
            return known
        own = self._run(request)
        if own.fault:
            rendezvous.put(f"{self._key} failed", True)
        verdicts = rendezvous.gather(f"{self._key} verdict", own, own_stage=True)
        faults = [f"on rank {rank}, {v.fault}" for rank, v in enumerate(verdicts) if v.fault]
        cacheable = all(each.cacheable for each in verdicts)
        packages = tuple(sorted({name for each in verdicts for name in each.packages}))
        # The first ranks may only have lost a peer, so a few faults are given.
        verdict = Verdict("; ".join(faults[:3]) or None, cacheable, packages=packages)
        self._cache.put(request, verdict)
        return verdict

    def _await_verdict(self, child: Child[Verdict]) -> Verdict:
        """Once another rank has found a fault, this one's process may wait for it for ever."""
        deadline = time.monotonic() + self._deadline
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                return child.channel.receive(_POLL_SECONDS)
            if self._rendezvous.has(f"{self._key} failed"):
                return Verdict()
        raise TimeoutError
