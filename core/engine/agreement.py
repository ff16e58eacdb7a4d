"""What the ranks of a replica must agree on, so that they run the same kernels and collectives."""

import itertools

import torch

from core import ops
from core.engine.group_trials import try_on_all_ranks
from core.engine.meta_model import MetaModel
from core.engine.rendezvous import Rendezvous
from core.errors import StartupError
from core.kernels.selection import KernelChoice, adopt_kernels, choose_kernels
from core.kernels.tuning import tune_kernels
from core.platforms import Platform
from core.plugins import Registry


def describe_device(platform: Platform) -> str:
    return f"{platform.name} {platform.target}, torch {torch.__version__}"


def check_same_device(rendezvous: Rendezvous, platform: Platform) -> None:
    """Refuse mixed devices: each TP rank samples for itself, so all must get identical results."""
    first, *others = rendezvous.gather("device", describe_device(platform))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise StartupError(
                f"Rank {rank} has {other}, but rank 0 has {first}. Give them the same."
            )


def agree_on_kernels(
    rendezvous: Rendezvous, meta_model: MetaModel, registry: Registry
) -> list[KernelChoice]:
    """The first rank of each stage tunes, runs the trials, and decides for the others.

    They take its tuning too: layers that every rank computes must round alike on all of them.
    """
    groups, platform = meta_model.planned.context.groups, meta_model.platform
    key = f"kernels {groups.stages.rank}"
    group_verdicts = try_on_all_ranks(rendezvous, meta_model.sites, registry, platform)
    if groups.tensor.rank or groups.attention.rank:
        decided, tuning = rendezvous.get(key, tuple[dict[str, str], str])
        platform.use_tuning(tuning)
        return adopt_kernels(meta_model.sites, registry, platform, decided)
    tune_kernels(meta_model.sites, registry, platform)
    platform.use_tuning(tuning := platform.saved_tuning())
    choices = choose_kernels(meta_model.sites, registry, platform, group_verdicts)
    rendezvous.put(key, ({choice.site.name: choice.decision for choice in choices}, tuning))
    return choices


def check_all_reduce(meta_model: MetaModel) -> None:
    """Check the sums across the real ranks, which a single-process trial cannot do."""
    group = meta_model.planned.context.groups.experts
    for site in meta_model.sites:
        if site.op in (ops.all_reduce, ops.reduce_scatter):
            dtype, device = getattr(torch, site.spec.dtype), meta_model.platform.device
            own = (torch.arange(1024, device=device) % group.size == group.rank).to(dtype)
            if not (site.run(own.repeat(group.size, 1), group) == 1).all():
                raise StartupError(
                    "A sum over the ranks came out wrong, so the links between the devices corrupt "
                    "data. Check the IOMMU and PCIe ACS settings, and `core doctor`."
                )


class CaptureAgreement:
    """Tells the ranks of a stage, after each graph capture, whether it failed on any of them.

    If every rank comes out of the capture, their collectives have matched, and all can fall back
    to eager steps together. If some are left waiting in a collective that the failed rank never
    reached, nothing can release them, so that rank stops the replica with the reason.
    """

    def __init__(self, rendezvous: Rendezvous, timeout: float) -> None:
        self._rendezvous, self._timeout = rendezvous, timeout
        self._captures = itertools.count()

    def __call__(self, failure: str | None) -> str | None:
        key, timeout = f"capture {next(self._captures)}", self._timeout if failure else None
        try:
            failures = self._rendezvous.gather(key, failure or "", own_stage=True, timeout=timeout)
        except TimeoutError:
            raise StartupError(
                f"A step cannot be captured on rank {self._rendezvous.rank}, though other ranks "
                f"went on with it: the model {failure}. Use --enforce-eager."
            ) from None
        return next(filter(None, failures), None)
