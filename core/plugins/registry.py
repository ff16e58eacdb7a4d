"""Finds the installed plugins and gathers what they declare."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import Any, Self

from core.errors import StartupError
from core.plugins.claims import check_claims
from core.plugins.declarations import (
    Command,
    Kernel,
    ModelEntry,
    OutputParserEntry,
    PlatformEntry,
    QuantFormatEntry,
)
from core.plugins.entry import paths_in
from core.plugins.faults import FAILURES, Fault
from core.plugins.paths import configured
from core.plugins.plugin import KERNELS, ROOT_WHEEL, Plugin
from core.settings import ModelSettings
from core.settings.plugins import Selection

GROUP = "core.plugins"
ESSENTIAL = "builtin"


@dataclass(frozen=True)
class Registry:
    """What the installed plugins declare. A command is given one."""

    plugins: tuple[Plugin, ...]

    @classmethod
    def discover(cls, selection: Selection | None = None) -> Self:
        """Import the plugins that the engine's settings select, or else the `CORE_*` variables."""
        selection = selection or Selection.create()
        found = [(Plugin.at(point), point) for point in entry_points(group=GROUP)]
        plugins: list[Plugin] = []
        for plugin, point in sorted(found, key=lambda pair: _seniority(pair[0])):
            if option := _excluding(plugin, selection):
                plugins.append(replace(plugin, disabled=option))
                continue
            plugin = plugin.loaded(point)
            try:
                check_claims(plugin, plugins)
            except Fault as fault:
                plugin = plugin.broken(fault)
            plugins.append(plugin)
        return cls(tuple(plugins))

    @property
    def platforms(self) -> Mapping[str, PlatformEntry]:
        return self._named("platforms")

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(self._named(*KERNELS).values())

    @property
    def quant_formats(self) -> Mapping[str, QuantFormatEntry]:
        return self._named("quant_formats")

    @property
    def models(self) -> Mapping[str, ModelEntry]:
        return self._named("models")

    @property
    def output_parsers(self) -> tuple[OutputParserEntry, ...]:
        return tuple(self._named("output_parsers").values())

    @property
    def commands(self) -> Mapping[str, Command]:
        return self._named("commands")

    def load(self, path: str, settings: ModelSettings | None = None) -> Any:
        """Import the code that a record names. A failure is put down to the record's plugin."""
        try:
            return configured(path, settings)
        except FAILURES as error:
            raise StartupError(self.blame(path, Fault.of(f"importing {path}", error))) from None

    def owner(self, path: str) -> Plugin | None:
        """The plugin that declares a record with this path."""
        for plugin in self.plugins:
            records = (record for each in plugin.declarations.values() for record in each)
            if any(path in paths_in(record) for record in records):
                return plugin
        return None

    def blame(self, path: str, fault: Fault) -> str:
        plugin = self.owner(path)
        return plugin.blame(plugin.flaws.get(path, fault)) if plugin else str(fault)

    def overrides(self, plugin: Plugin) -> Iterator[tuple[str, Plugin]]:
        """The names that it takes over, each with the plugin that loses it."""
        for kind in plugin.declarations.keys() - {"settings"}:
            names = {record.name for record in plugin.records(kind) if record.override}
            for other in self.plugins:
                theirs = (record for record in other.records(kind) if not record.override)
                yield from ((record.name, other) for record in theirs if record.name in names)

    def inventory(self) -> list[str]:
        """Equal wherever the same plugins are at work."""
        selected = (plugin for plugin in self.plugins if not plugin.disabled)
        return [f"{p.name} ({p.distribution}{', broken' * bool(p.fault)})" for p in selected]

    def faults(self) -> str:
        """Sentences to append to a "not found" error, since a plugin's absence may be its cause."""
        faults = "".join(f" {p.blame(fault)}" for p in self.plugins for fault in p.faults())
        for option in ("--plugins", "--disable-plugin"):
            if absent := [str(plugin) for plugin in self.plugins if plugin.disabled == option]:
                faults += f" {option} leaves out {', '.join(absent)}."
        return faults

    def _named(self, *kinds: str) -> dict[str, Any]:
        records = (r for kind in kinds for plugin in self.plugins for r in plugin.records(kind))
        return {r.name: r for r in sorted(records, key=lambda record: record.override)}


def _seniority(plugin: Plugin) -> tuple[bool, bool, str, str]:
    """Core's own come first, so a newcomer is the one refused for taking a name."""
    wheel = plugin.wheel
    return wheel != ROOT_WHEEL, not wheel.startswith(ROOT_WHEEL), plugin.name, wheel


def _excluding(plugin: Plugin, selection: Selection) -> str | None:
    if (plugin.name, plugin.wheel) == (ESSENTIAL, ROOT_WHEEL):
        return None
    if any(map(plugin.answers_to, selection.disable_plugin)):
        return "--disable-plugin"
    if selection.plugins is None or plugin.wheel == ROOT_WHEEL:
        return None
    return None if any(map(plugin.answers_to, selection.plugins)) else "--plugins"
