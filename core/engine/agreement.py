"""What the ranks of a replica settle together as they start."""

import torch

from core import ops
from core.engine.meta_model import MetaModel
from core.engine.rendezvous import Rendezvous
from core.errors import StartupError
from core.kernels.selection import Choice, adopt_kernels, choose_kernels
from core.platforms import Platform
from core.plugins import Registry


def describe_device(platform: Platform) -> str:
    return f"{platform.name} {platform.target}, torch {torch.__version__}"


def check_alike(rendezvous: Rendezvous, platform: Platform) -> None:
    """Ranks compute some things side by side, such as samples, and must get the same bits."""
    first, *others = rendezvous.gather("device", describe_device(platform))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise StartupError(
                f"Rank {rank} has {other}, but rank 0 has {first}. Give them the same."
            )


def agree_on_kernels(
    rendezvous: Rendezvous, meta_model: MetaModel, registry: Registry
) -> list[Choice]:
    """The first rank of each stage runs the trials, and decides for the others."""
    groups, platform = meta_model.planned.context.groups, meta_model.platform
    topic = f"kernels {groups.stages.rank}"
    if groups.tensor.rank or groups.attention.rank:
        decided = rendezvous.hear(topic, dict[str, str])
        return adopt_kernels(meta_model.sites, registry, platform, decided)
    choices = choose_kernels(meta_model.sites, registry, platform)
    rendezvous.tell(topic, {choice.site.name: choice.provider for choice in choices})
    return choices


def check_sums(meta_model: MetaModel) -> None:
    """A trial has one process, so this is the first time that the chosen collectives cross."""
    group = meta_model.planned.context.groups.experts
    for site in meta_model.sites:
        if site.op is ops.all_reduce:
            dtype, device = getattr(torch, site.spec.dtype), meta_model.platform.device
            own = (torch.arange(1024, device=device) % group.size == group.rank).to(dtype)
            if not (site.run(own[None], group) == 1).all():
                raise StartupError(
                    "A sum over the ranks came out wrong, so the links between the devices corrupt "
                    "data. Check the IOMMU and PCIe ACS settings, and `core doctor`."
                )
