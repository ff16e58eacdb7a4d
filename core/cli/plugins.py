"""`core plugins`."""

from collections.abc import Iterator

from core.errors import printable, summarize
from core.plugins import NotApplicableError, PlatformEntry, Registry
from core.plugins.faults import FAILURES
from core.plugins.plugin import Plugin
from core.settings import Settings
from core.settings.base import flag


def run(settings: Settings, registry: Registry) -> int:
    for plugin in registry.plugins:
        for line in _describe(plugin, registry):
            print(printable(line))
    return 0


def _describe(plugin: Plugin, registry: Registry) -> Iterator[str]:
    if plugin.disabled:
        yield f"{plugin}: left out by {plugin.disabled}"
        return
    if plugin.error:
        yield f"{plugin}: broken: {plugin.error.problem}"
        yield f"  fix: {plugin.error.fix}"
        return
    path_errors, platforms = (
        plugin.all_errors(),
        {p.name: _probe(p) for p in plugin.records("platforms")},
    )
    states = {state for state, _ in platforms.values()}
    state = "broken" if "broken" in states else states.pop() if len(states) == 1 else "ready"
    yield f"{plugin}: {'partly broken' if path_errors else state}"
    for error in path_errors:
        yield f"  fault: {error.problem}"
        yield f"  fix: {error.fix}"
    for name, (state, detail) in platforms.items():
        yield f"  platform {name}: {state}: {detail}"
    for kind in plugin.declarations:
        names = [record.name for record in plugin.records(kind)]
        if kind == "settings":
            names = [flag(name) for each in plugin.settings() for name in each.model_fields]
        if kind == "foreign_flags":
            names = [f"{len(names)} of other engines' flags"]
        if names and kind not in ("platforms", "install_hints"):
            yield f"  {kind.replace('_', ' ')}: {', '.join(names)}"
    for name, other in registry.overrides(plugin):
        yield f"  overrides {name} of {other}"


def _probe(platform: PlatformEntry) -> tuple[str, str]:
    try:
        return "ready", platform.probe()
    except NotApplicableError as error:
        return "does not apply here", str(error)
    except FAILURES as error:
        return "broken", summarize(error)
