"""Which platform to run on. Decided from the probes alone, so a wrong one fails in a moment."""

from core.errors import StartupError, suggest, summarize
from core.plugins.declarations import NotApplicableError, PlatformEntry
from core.plugins.registry import Registry


def choose_platform(registry: Registry, name: str) -> PlatformEntry:
    platforms = registry.platforms
    if name != "auto" and name not in platforms:
        advice = suggest(name, platforms) or f" Install its wheel, such as core-llm-{name}."
        raise StartupError(
            f"No installed plugin provides the platform {name!r}; there are "
            f"{', '.join(sorted(platforms))}.{advice}{registry.faults()}"
        )
    candidates = platforms.values() if name == "auto" else [platforms[name]]
    reasons = []
    for entry in sorted(candidates, key=lambda entry: -entry.priority):
        try:
            entry.probe()
        except NotApplicableError as error:
            reasons.append(f"The platform {entry.name} does not apply here: {error}.")
        except Exception as error:
            # Quietly falling back would hide a broken GPU behind a slow CPU.
            raise StartupError(
                f"The platform {entry.name} is present but unusable: {summarize(error)}. "
                "Fix that, or name another with --platform (`core plugins` lists them)."
            ) from None
        else:
            return entry
    raise StartupError(f"{' '.join(reasons)} `core plugins` lists the platforms that do.")
