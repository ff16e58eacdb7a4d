"""`core plugins`."""

from core.errors import summarize
from core.plugins import NotApplicableError, PlatformEntry, Registry
from core.plugins.registry import Plugin
from core.settings import Settings


def run(settings: Settings, registry: Registry) -> int:
    for plugin in registry.plugins:
        states = {p.name: _probe(p) for p in plugin.declarations.get("platforms", ())}
        print(f"{plugin.name} ({plugin.distribution}): {_state(plugin, states)}")
        for name, (state, detail) in states.items():
            print(f"  platform {name}: {state}: {detail}")
        for kind, items in plugin.declarations.items():
            if kind != "platforms":
                print(f"  {kind.replace('_', ' ')}: {', '.join(item.name for item in items)}")
    return 0


def _probe(platform: PlatformEntry) -> tuple[str, str]:
    try:
        return "ready", platform.probe()
    except NotApplicableError as error:
        return "does not apply here", str(error)
    except Exception as error:
        return "broken", summarize(error)


def _state(plugin: Plugin, platforms: dict[str, tuple[str, str]]) -> str:
    if plugin.fault:
        return f"broken: {plugin.fault}"
    states = {state for state, _ in platforms.values()}
    return "broken" if "broken" in states else states.pop() if len(states) == 1 else "ready"
