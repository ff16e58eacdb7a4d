"""For each site: the user's override, else the best kernel that fits and passes, else the
reference. The choice is made once, and nothing falls back during a request."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pkgutil import resolve_name

from core.errors import StartupError, suggest, summarize
from core.kernels.trials import Trials
from core.ops import Site
from core.platforms import Capturer, Platform
from core.plugins import Kernel, Registry

log = logging.getLogger(__name__)

REFERENCE = "reference"


@dataclass(frozen=True)
class Choice:
    site: Site
    kernel: Kernel | None
    """None for the reference."""
    losers: Mapping[str, str]
    """Why each other provider lost."""

    @property
    def provider(self) -> str:
        return self.kernel.provider if self.kernel else REFERENCE

    def bind(self, capturer: Capturer | None) -> None:
        site, kernel = self.site, self.kernel
        if kernel:
            implementation, capturable = resolve_name(kernel.load), kernel.capturable
        else:
            implementation = site.op.reference
            capturable = site.op.capturable and bool(capturer and capturer.captures_references)
        site.implementation = implementation(site.spec) if site.op.stateful else implementation
        site.repack = resolve_name(kernel.repack) if kernel and kernel.repack else None
        site.run = site.implementation
        if capturer and not capturable:
            site.run = capturer.split(site.implementation)


def choose_kernels(sites: Sequence[Site], registry: Registry, platform: Platform) -> list[Choice]:
    kernels = sorted(registry.kernels, key=lambda kernel: -kernel.priority)
    rivals = {site.op.name: [k for k in kernels if k.op == site.op.name] for site in sites}
    for op, provider in platform.settings.kernel.items():
        if op not in rivals:
            raise StartupError(
                f"--kernel {op}={provider}: this model uses no op {op!r}, only "
                f"{', '.join(sorted(rivals))}.{suggest(op, rivals)}"
            )
        providers = [*(kernel.provider for kernel in rivals[op]), REFERENCE]
        if provider not in providers:
            raise StartupError(
                f"--kernel {op}={provider}: the providers of {op} are "
                f"{', '.join(providers)}.{registry.faults()}"
            )
    with closing(Trials(platform)) as trials:
        return [_choose(site, rivals[site.op.name], platform, trials) for site in sites]


def _choose(site: Site, rivals: list[Kernel], platform: Platform, trials: Trials) -> Choice:
    forced = platform.settings.kernel.get(site.op.name)
    winner, losers = None, {}
    for kernel in rivals:
        if forced not in (None, kernel.provider):
            losers[kernel.provider] = f"--kernel chose {forced}"
        elif misfit := _misfit(kernel, site, platform):
            losers[kernel.provider] = f"does not fit: {misfit}"
        elif winner:
            losers[kernel.provider] = f"lower priority than {winner.provider}"
        elif fault := trials.fault(kernel, site):
            losers[kernel.provider] = f"failed its trial: {fault}"
            log.warning("Kernel %s is set aside for [%s]: %s", kernel.name, site.spec, fault)
        else:
            winner = kernel

    if forced in losers:
        raise StartupError(
            f"--kernel {site.op.name}={forced} {losers[forced]}, for [{site.spec}]. "
            "Drop the flag to let another kernel serve."
        )
    local = [kernel.provider for kernel in rivals if platform.name in kernel.platforms]
    if local and not winner and not forced:
        reasons = "; ".join(f"{provider} {losers[provider]}" for provider in local)
        log.warning("%s [%s] runs on the slow reference: %s", site.op.name, site.spec, reasons)
    return Choice(site, winner, losers)


def _misfit(kernel: Kernel, site: Site, platform: Platform) -> str | None:
    if platform.name not in kernel.platforms:
        return f"it is for the {' or '.join(kernel.platforms)} platform"
    try:
        return kernel.check(site.spec, platform)
    except Exception as error:
        return f"its check raised {summarize(error)}"
