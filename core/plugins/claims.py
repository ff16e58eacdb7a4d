"""Name conflicts between plugins. The first to declare a name keeps it, unless overridden."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from core.plugins.faults import PluginError
from core.plugins.plugin import KERNELS, Plugin, settings_class
from core.settings import EngineSettings, Settings

_Claim = tuple[str, str, bool]
"""A kind, a name, and whether it is claimed as an override."""


def check_claims(plugin: Plugin, earlier: Sequence[Plugin]) -> None:
    owners: dict[_Claim, object] = {claim: each for each in earlier for claim in _claims(each)}
    if plugin.declarations.get("settings"):
        owners |= _options(earlier)
    for claim in _claims(plugin):
        kind, name, overrides = claim
        if kind == "kernels" and name.endswith("=reference"):
            raise PluginError(f"{name} is the name of the op's own code", "Rename the provider.")
        if (owner := owners.get(claim)) is None:
            owners[claim] = plugin
            continue
        what = kind.replace("_", " ")
        if owner is plugin:
            raise PluginError(f"{name} is twice among its {what}", "Keep one.")
        if overrides:
            raise PluginError(
                f"it overrides {name}, as {owner} already does", "Disable one of the two."
            )
        fix = "Rename it, or declare it with override=True to replace that one."
        raise PluginError(
            f"{name} is already among the {what} of {owner}",
            "Begin its name with the plugin's." if kind == "settings" else fix,
        )


def _claims(plugin: Plugin) -> Iterator[_Claim]:
    for kind, records in plugin.declarations.items():
        for record in records if kind != "settings" else ():
            yield "kernels" if kind in KERNELS else kind, record.name, record.override
    for settings in plugin.settings():
        yield from (("settings", name, False) for name in settings.model_fields)


def _options(plugins: Sequence[Plugin]) -> dict[_Claim, object]:
    """The options of the engine and of commands, which a plugin's settings must not reuse."""
    owners: dict[str, object] = {}
    for command in (each for plugin in plugins for each in plugin.records("commands")):
        with suppress(PluginError):
            names = settings_class(command.settings, Settings).model_fields
            owners |= dict.fromkeys(names, f"`core {command.name}`")
    owners |= dict.fromkeys(EngineSettings.model_fields, "the engine")
    return {("settings", name, False): owner for name, owner in owners.items()}
