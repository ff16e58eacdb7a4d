"""Chooses the kernel for each site.

The user's override comes first, then the best kernel that fits the spec and passes its trial, and
then the op's reference. Where rivals are timed, each size class gets its fastest. The choice is
made once, so nothing falls back during a request.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from core.errors import StartupError, suggest
from core.kernels.compatibility import unsupported_reason
from core.kernels.messages import SizeClass, Verdict
from core.kernels.size_classes import BackendBySize, ClassTable, function_by_size, size_classes
from core.kernels.trials import TrialRunner
from core.ops import Site
from core.platforms import Capturer, Platform
from core.plugins import Kernel, Registry
from core.plugins.paths import configured
from core.settings import EngineSettings

log = logging.getLogger(__name__)

REFERENCE = "reference"

GroupVerdicts = Mapping[tuple[Kernel, Site], Verdict]
"""The results of the trials that all the ranks ran together."""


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
    by_size: Mapping[SizeClass, Kernel] = field(default_factory=dict)
    """If several kernels share the site, the one for each size class. `kernel` is the first."""

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(self.by_size.values() or filter(None, [self.kernel])))

    @property
    def provider(self) -> str:
        return "+".join(kernel.provider for kernel in self.kernels) or REFERENCE

    @property
    def decision(self) -> str:
        """The choice as `adopt_kernels` reads it."""
        return " ".join(kernel.provider for kernel in self.by_size.values()) or self.provider

    def kernel_at(self, size: int, decoding: bool) -> Kernel:
        kernel = ClassTable(self.by_size).find(size, decoding) if self.by_size else self.kernel
        assert isinstance(kernel, Kernel)
        return kernel

    def bind(self, capturer: Capturer | None) -> None:
        """Import the kernels, and make them the site's `run`."""
        site, kernel = self.site, self.kernel
        if kernel:
            built = {
                each: self._build(configured(each.load, self.settings)) for each in self.kernels
            }
            site.implementation = built[kernel]
            capturable = all(each.capturable for each in built)
            if self.by_size:
                dispatch = BackendBySize if site.op.stateful else function_by_size
                site.implementation = dispatch({size: built[k] for size, k in self.by_size.items()})
        else:
            site.implementation = self._build(site.op.reference)
            capturable = site.op.capturable and bool(capturer and capturer.captures_references)
        site.repack = resolve_name(kernel.repack) if kernel and kernel.repack else None
        site.run = site.implementation
        if capturer and not capturable:
            site.run = capturer.split(site.implementation)

    def _build(self, implementation: Any) -> Any:
        return implementation(self.site.spec) if self.site.op.stateful else implementation


def choose_kernels(
    sites: Sequence[Site],
    registry: Registry,
    platform: Platform,
    group_verdicts: GroupVerdicts | None = None,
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
                choice = _choose(
                    site, candidates[site.op.name], registry, platform, trials, group_verdicts
                )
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


def fitting_kernels(site: Site, registry: Registry, platform: Platform) -> list[Kernel]:
    """The kernels that may serve the site, if they pass their trials."""
    forced = platform.settings.kernel.get(site.op.name)
    allowed = (k for k in registry.kernels if k.op == site.op.name and forced in (None, k.provider))
    return [kernel for kernel in allowed if not _misfit(kernel, site, platform)]


def presume_kernels(sites: Sequence[Site], registry: Registry, platform: Platform) -> None:
    """Take each site's likeliest kernel, with no trial, in order to plan memory."""
    for site in sites:
        fitting = fitting_kernels(site, registry, platform)
        _assign(site, max(fitting, key=lambda kernel: kernel.priority, default=None))


def adopt_kernels(
    sites: Sequence[Site], registry: Registry, platform: Platform, decided: Mapping[str, str]
) -> list[KernelChoice]:
    """Take another rank's `KernelChoice.decision`s, by the names of the sites."""
    installed, choices = {kernel.name: kernel for kernel in registry.kernels}, []
    for site in sorted(sites, key=lambda site: not site.op.fusion):
        decision, kernels = decided.get(site.name), []
        if decision is None and site.needed and not site.op.fusion:
            raise _ranks_differ(site, decision, "that rank has no such layer")
        for provider in decision.split() if decision and decision != REFERENCE else ():
            if not (kernel := installed.get(f"{site.op.name}={provider}")):
                raise _ranks_differ(site, provider, "it is not installed")
            if misfit := _misfit(kernel, site, platform):
                raise _ranks_differ(site, provider, misfit)
            kernels.append(kernel)
        choice = _choice(site, kernels, {}, False, platform)
        _assign(site, choice.kernel)
        choices += [choice] if decision else []
    return choices


def _ranks_differ(site: Site, provider: str | None, misfit: str) -> StartupError:
    return StartupError(
        f"The ranks differ: the first chose {provider} for {site.name}, but on another "
        f"{misfit}. Install the same on every host, or choose with --kernel."
    )


def _choice(
    site: Site, winners: list[Kernel], rejected: dict[str, str], fell_back: bool, platform: Platform
) -> KernelChoice:
    """`winners` is a kernel for each size class, or one for all, or none."""
    shared = len(set(winners)) > 1
    by_size = dict(zip(size_classes(site.op, platform), winners, strict=True)) if shared else {}
    first = winners[0] if winners else None
    return KernelChoice(site, first, rejected, fell_back, platform.settings, by_size)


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
    group_verdicts: GroupVerdicts | None,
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
    passed: dict[Kernel, Verdict] = {}
    for kernel in fitting:
        if passed and not timed:
            rejected[kernel.provider] = f"lower priority than {next(iter(passed)).provider}"
            continue
        if site.op.all_ranks:  # with no other ranks, as in `core kernels`, it is only presumed
            verdict = (group_verdicts or {}).get((kernel, site), Verdict())
        else:
            verdict = Verdict() if platform.absent else trials.judge(kernel, site, timed)
        if verdict.fault:
            rejected[kernel.provider] = f"failed its trial: {verdict.fault}"
            log.warning(
                "Kernel %s is set aside for [%s]: %s. It is from the plugin %s.",
                *(kernel.name, site.spec, verdict.fault, registry.owner(kernel.load)),
            )
        else:
            passed[kernel] = verdict
    winners = _fastest(passed)
    for kernel in passed:
        if kernel not in winners:
            rejected[kernel.provider] = _why_it_lost(kernel, winners, passed, site, platform)

    if forced in rejected:
        raise StartupError(
            f"--kernel {site.op.name}={forced} {rejected[forced]}, for [{site.spec}]. "
            "Drop the flag to let another kernel serve."
        )
    failed = any(reason.startswith("failed") for reason in rejected.values())
    unserved = not (winners or forced or site.op.fusion) and bool(
        _platform_providers(candidates, platform)
    )
    return _choice(site, winners, rejected, failed or unserved, platform)


def _fastest(passed: Mapping[Kernel, Verdict]) -> list[Kernel]:
    """Return the fastest kernel for each size class. If any was not timed, return the first.

    A site has one weight or cache, so its kernels must share a layout. That is the layout whose
    kernels are fastest over all the classes, by the geometric mean.
    """
    if not passed or not all(verdict.seconds for verdict in passed.values()):
        return list(passed)[:1]

    def fastest_with(layout: str) -> list[tuple[float, Kernel]]:
        rivals = [kernel for kernel, verdict in passed.items() if verdict.layout == layout]
        by_class = zip(*(passed[kernel].seconds for kernel in rivals), strict=True)
        return [(min(times), rivals[times.index(min(times))]) for times in by_class]

    teams = map(fastest_with, dict.fromkeys(verdict.layout for verdict in passed.values()))
    best = min(teams, key=lambda team: math.prod(seconds for seconds, _ in team))
    return [kernel for _, kernel in best]


def _why_it_lost(
    kernel: Kernel,
    winners: list[Kernel],
    passed: Mapping[Kernel, Verdict],
    site: Site,
    platform: Platform,
) -> str:
    if not all(verdict.seconds for verdict in passed.values()):
        return f"lower priority than {winners[0].provider}"
    own, best = passed[kernel].seconds, [passed[k].seconds[i] for i, k in enumerate(winners)]
    worst = max(range(len(own)), key=lambda index: own[index] / best[index])
    reason = (
        f"slower than {winners[worst].provider}: {own[worst] * 1e6:.1f} against "
        f"{best[worst] * 1e6:.1f} microseconds at {size_classes(site.op, platform)[worst]}"
    )
    wins_some = any(mine < theirs for mine, theirs in zip(own, best, strict=True))
    return reason + "; it wins at other sizes, but needs a layout of its own" * wins_some


def _report_fallbacks(
    choices: list[KernelChoice], candidates: Mapping[str, list[Kernel]], platform: Platform
) -> None:
    """Warn of each site that runs on the reference although the user did not ask for that."""
    heavy = set()
    for choice in choices:
        op = choice.site.op
        # Without an `all_ranks` fusion, the platform's collective and its norm serve.
        if choice.kernel or op.all_ranks or op.name in platform.settings.kernel:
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
