"""Chooses the kernel for each site.

The user's override comes first, then the best kernel that fits the spec and passes its trial, and
then the op's reference. The choice is made once, so nothing falls back during a request.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pkgutil import resolve_name

from core.errors import StartupError, suggest
from core.kernels.compatibility import unsupported_reason
from core.kernels.messages import Verdict
from core.kernels.trials import TrialRunner
from core.ops import Site
from core.platforms import Capturer, Platform
from core.plugins import Kernel, Registry
from core.plugins.paths import configured
from core.settings import EngineSettings

log = logging.getLogger(__name__)

REFERENCE = "reference"


@dataclass(frozen=True)
class KernelChoice:
    """The kernel that was chosen for a site, and why the others were not."""

    site: Site
    kernel: Kernel | None
    """None for the reference."""
    rejected: Mapping[str, str]
    """The reason for passing over each other provider."""
    fell_back: bool = False
    """Whether a kernel failed its trial, or none of the platform's own fits."""
    settings: EngineSettings | None = None
    """The engine's settings, for a kernel that takes its plugin's settings."""

    @property
    def provider(self) -> str:
        return self.kernel.provider if self.kernel else REFERENCE

    def bind(self, capturer: Capturer | None) -> None:
        """Import the kernel, and make it the site's `run`."""
        site, kernel = self.site, self.kernel
        if kernel:
            implementation, capturable = configured(kernel.load, self.settings), kernel.capturable
        else:
            implementation = site.op.reference
            capturable = site.op.capturable and bool(capturer and capturer.captures_references)
        site.implementation = implementation(site.spec) if site.op.stateful else implementation
        site.repack = resolve_name(kernel.repack) if kernel and kernel.repack else None
        site.run = site.implementation
        if capturer and not capturable:
            site.run = capturer.split(site.implementation)


def choose_kernels(
    sites: Sequence[Site], registry: Registry, platform: Platform
) -> list[KernelChoice]:
    """Choose for every site that is needed. Fusions go first, since they replace other sites."""
    kernels = sorted(registry.kernels, key=lambda kernel: -kernel.priority)
    candidates = {site.op.name: [k for k in kernels if k.op == site.op.name] for site in sites}
    for op, provider in platform.settings.kernel.items():
        if op not in candidates:
            raise StartupError(
                f"--kernel {op}={provider}: this model uses no op {op!r}, only "
                f"{', '.join(sorted(candidates))}.{suggest(op, candidates)}"
            )
        providers = [*(kernel.provider for kernel in candidates[op]), REFERENCE]
        if provider not in providers:
            raise StartupError(
                f"--kernel {op}={provider}: the providers of {op} are "
                f"{', '.join(providers)}.{registry.faults()}"
            )
    choices = []
    with closing(TrialRunner(platform)) as trials:
        for site in sorted(sites, key=lambda site: not site.op.fusion):
            if site.needed:
                choice = _choose(site, candidates[site.op.name], registry, platform, trials)
                _assign(site, choice.kernel)
                if (
                    choice.kernel
                    or not site.op.fusion
                    or _platform_providers(candidates[site.op.name], platform)
                ):
                    choices.append(choice)
    if _platform_providers(kernels, platform) or platform.settings.strict_kernels:
        _report_fallbacks(choices, candidates, platform)
    return choices


def presume_kernels(sites: Sequence[Site], registry: Registry, platform: Platform) -> None:
    """Take each site's likeliest kernel, with no trial, in order to plan memory."""
    kernels = sorted(registry.kernels, key=lambda kernel: -kernel.priority)
    for site in sites:
        forced = platform.settings.kernel.get(site.op.name)
        candidates = (k for k in kernels if k.op == site.op.name and forced in (None, k.provider))
        _assign(site, next((k for k in candidates if not _misfit(k, site, platform)), None))


def adopt_kernels(
    sites: Sequence[Site], registry: Registry, platform: Platform, decided: Mapping[str, str]
) -> list[KernelChoice]:
    """Take the providers that another rank chose, by the names of the sites."""
    kernels, choices = {kernel.name: kernel for kernel in registry.kernels}, []
    for site in sorted(sites, key=lambda site: not site.op.fusion):
        provider, kernel, misfit = decided.get(site.name), None, None
        if provider is None:
            misfit = "that rank has no such layer" if site.needed and not site.op.fusion else None
        elif provider != REFERENCE:
            kernel = kernels.get(f"{site.op.name}={provider}")
            misfit = _misfit(kernel, site, platform) if kernel else "it is not installed"
        if misfit:
            raise StartupError(
                f"The ranks differ: the first chose {provider} for {site.name}, but on another "
                f"{misfit}. Install the same on every host, or choose with --kernel."
            )
        _assign(site, kernel)
        choices += [KernelChoice(site, kernel, {}, settings=platform.settings)] if provider else []
    return choices


def _assign(site: Site, kernel: Kernel | None) -> None:
    site.fused, site.layout = site.op.fusion and bool(kernel), kernel.repack if kernel else None


def _platform_providers(kernels: list[Kernel], platform: Platform) -> list[str]:
    return [kernel.provider for kernel in kernels if platform.name in kernel.platforms]


def _choose(
    site: Site,
    candidates: list[Kernel],
    registry: Registry,
    platform: Platform,
    trials: TrialRunner,
) -> KernelChoice:
    forced = platform.settings.kernel.get(site.op.name)
    rejected, fitting = {}, []
    for kernel in candidates:
        if forced not in (None, kernel.provider):
            rejected[kernel.provider] = f"--kernel chose {forced}"
        elif misfit := _misfit(kernel, site, platform):
            rejected[kernel.provider] = f"does not fit: {misfit}"
        else:
            fitting.append(kernel)

    timed = platform.times_rivals and len(fitting) > 1
    passed: dict[Kernel, float] = {}
    for kernel in fitting:
        if passed and not timed:
            rejected[kernel.provider] = f"lower priority than {next(iter(passed)).provider}"
            continue
        verdict = Verdict() if platform.absent else trials.judge(kernel, site, timed)
        if verdict.fault:
            rejected[kernel.provider] = f"failed its trial: {verdict.fault}"
            log.warning(
                "Kernel %s is set aside for [%s]: %s. It is from the plugin %s.",
                *(kernel.name, site.spec, verdict.fault, registry.owner(kernel.load)),
            )
        else:
            passed[kernel] = verdict.seconds
    winner = min(passed, key=passed.__getitem__, default=None)
    for kernel, seconds in passed.items():
        if winner and kernel is not winner:
            times = f"{seconds * 1e6:.1f} against {passed[winner] * 1e6:.1f} microseconds"
            rejected[kernel.provider] = f"slower than {winner.provider}: {times}"

    if forced in rejected:
        raise StartupError(
            f"--kernel {site.op.name}={forced} {rejected[forced]}, for [{site.spec}]. "
            "Drop the flag to let another kernel serve."
        )
    failed = any(reason.startswith("failed") for reason in rejected.values())
    unserved = not (winner or forced or site.op.fusion) and bool(
        _platform_providers(candidates, platform)
    )
    return KernelChoice(site, winner, rejected, failed or unserved, platform.settings)


def _report_fallbacks(
    choices: list[KernelChoice], candidates: Mapping[str, list[Kernel]], platform: Platform
) -> None:
    """Warn of each site that runs on the reference although the user did not ask for that."""
    heavy = set()
    for choice in choices:
        op = choice.site.op
        if choice.kernel or op.name in platform.settings.kernel:
            continue
        if providers := _platform_providers(candidates[op.name], platform):
            reasons = "; ".join(f"{provider} {choice.rejected[provider]}" for provider in providers)
            log.warning(
                "%s [%s] runs on the slow reference: %s", op.name, choice.site.spec, reasons
            )
        if op.heavy:
            heavy.add(op.name)
    if not heavy:
        return
    problem = f"No kernel serves {', '.join(sorted(heavy))}, where most of a step's time goes."
    if platform.settings.strict_kernels:
        raise StartupError(
            f"{problem} `core kernels` gives the reasons. Without --strict-kernels, the reference "
            "serves, slowly."
        )
    rule = "=" * 78
    advice = "`core kernels` gives the reasons, and --strict-kernels makes this an error."
    log.error("\n%s\n%s\nAnswers will be right, but SLOW.\n%s\n%s", rule, problem, advice, rule)


def _misfit(kernel: Kernel, site: Site, platform: Platform) -> str | None:
    if platform.name not in kernel.platforms:
        return f"it is for the {' or '.join(kernel.platforms)} platform"
    return unsupported_reason(kernel, site.spec, platform)
