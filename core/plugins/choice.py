"""Which platform to run on. Decided from the probes alone, so a wrong one fails in a moment."""

import os

from core.errors import StartupError, suggest, summarize
from core.plugins.declarations import NotApplicableError, PlatformEntry
from core.plugins.faults import FAILURES
from core.plugins.registry import Registry
from core.settings import EngineSettings


def choose_platform(registry: Registry, name: str, target: str | None = None) -> PlatformEntry:
    """The named platform, or the best that applies. With a `target`, no hardware is probed."""
    platforms = registry.platforms
    if name != "auto" and name not in platforms:
        advice = suggest(name, platforms) or f" Install its wheel, such as core-llm-{name}."
        raise StartupError(
            f"No installed plugin provides the platform {name!r}; there are "
            f"{', '.join(sorted(platforms))}.{advice}{registry.faults()}"
        )
    candidates = platforms.values() if name == "auto" else [platforms[name]]
    if target:
        return _check_importable(registry, _for_target(registry, list(candidates), target))
    reasons = []
    for entry in sorted(candidates, key=lambda entry: -entry.priority):
        try:
            entry.probe()
        except NotApplicableError as error:
            reasons.append(f"The platform {entry.name} does not apply here: {error}.")
        except FAILURES as error:
            # Quietly falling back would hide a broken GPU behind a slow CPU.
            reason = summarize(error).rstrip(".")
            raise StartupError(
                f"The platform {entry.name} is present but unusable: {reason}. "
                f"`core doctor` says more about {registry.owner(entry.load)}, and --platform "
                "chooses another."
            ) from None
        else:
            return _check_importable(registry, entry)
    raise StartupError(f"{' '.join(reasons)} `core plugins` lists the platforms that do.")


def platform_of_ranks(registry: Registry, settings: EngineSettings) -> PlatformEntry:
    """The platform as a front end sees it. Its host needs no device if Ray runs the ranks."""
    elsewhere = settings.distributed_executor_backend == "ray" and os.environ.get("RAY_ADDRESS")
    if elsewhere and settings.platform in registry.platforms:
        return registry.platforms[settings.platform]
    return choose_platform(registry, settings.platform, settings.emulate)


def _check_importable(registry: Registry, entry: PlatformEntry) -> PlatformEntry:
    plugin = registry.owner(entry.load)
    if plugin and (error := plugin.path_errors.get(entry.load)):
        raise StartupError(f"{plugin.explain(error)} --platform chooses another than {entry.name}.")
    return entry


def _for_target(registry: Registry, candidates: list[PlatformEntry], target: str) -> PlatformEntry:
    owners = {
        each: entry
        for entry in registry.platforms.values()
        for each in (*entry.targets, *entry.devices)
    }
    if target not in owners:
        advice = f"There are {', '.join(owners)}." if owners else "Install a GPU platform's wheel."
        raise StartupError(
            f"No installed platform knows the GPU {target!r}. {advice}"
            f"{suggest(target, owners)}{registry.faults()}"
        )
    if owners[target] not in candidates:
        raise StartupError(f"{target} is a target of --platform {owners[target].name}. Use that.")
    return owners[target]
