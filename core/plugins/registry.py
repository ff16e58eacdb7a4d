"""Finds the installed plugins and gathers what they declare."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.metadata import entry_points
from typing import Any, Self

from core.errors import StartupError
from core.plugins.claims import check_claims
from core.plugins.declarations import (
    Command,
    ConnectorEntry,
    ContainerEntry,
    DrafterEntry,
    Kernel,
    LogitsProcessorEntry,
    ModelEntry,
    OutputParserEntry,
    PlatformEntry,
    QuantFormatEntry,
    VisionEntry,
)
from core.plugins.entry import paths_in
from core.plugins.faults import FAILURES, PluginError
from core.plugins.foreign import ForeignFlag
from core.plugins.hints import InstallHint
from core.plugins.paths import configured
from core.plugins.plugin import KERNELS, ROOT_WHEEL, Plugin
from core.settings import ModelSettings
from core.settings.plugins import PluginSelection

GROUP = "core.plugins"
ESSENTIAL = "builtin"


@dataclass(frozen=True)
class Registry:
    """What the installed plugins declare. A command is given one."""

    plugins: tuple[Plugin, ...]

    @classmethod
    def discover(cls, selection: PluginSelection | None = None) -> Self:
        """Import the plugins that the engine's settings select, or else the `CORE_*` variables."""
        selection = selection or PluginSelection.create()
        found = [(Plugin.from_entry_point(point), point) for point in entry_points(group=GROUP)]
        plugins: list[Plugin] = []
        for plugin, point in sorted(found, key=lambda pair: _load_order(pair[0])):
            if option := _disabling_option(plugin, selection):
                plugins.append(replace(plugin, disabled=option))
                continue
            plugin = plugin.loaded(point)
            try:
                check_claims(plugin, plugins)
            except PluginError as fault:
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
    def containers(self) -> Mapping[str, ContainerEntry]:
        return self._named("containers")

    @property
    def models(self) -> Mapping[str, ModelEntry]:
        return self._named("models")

    @property
    def vision(self) -> Mapping[str, VisionEntry]:
        return self._named("vision")

    @property
    def output_parsers(self) -> tuple[OutputParserEntry, ...]:
        return tuple(self._named("output_parsers").values())

    @property
    def logits_processors(self) -> tuple[LogitsProcessorEntry, ...]:
        return tuple(self._named("logits_processors").values())

    @property
    def connectors(self) -> Mapping[str, ConnectorEntry]:
        return self._named("connectors")

    @property
    def drafters(self) -> Mapping[str, DrafterEntry]:
        return self._named("drafters")

    @property
    def commands(self) -> Mapping[str, Command]:
        return self._named("commands")

    @property
    def foreign_flags(self) -> Mapping[str, ForeignFlag]:
        return self._named("foreign_flags")

    def wheel_for(self, kind: str, name: str) -> str | None:
        """The wheel that an `InstallHint` recommends for a name, if there is a hint for it."""
        return next((hint.wheel for hint in self._hints(kind, name) if hint.wheel), None)

    def why_unsupported(self, architecture: str) -> str | None:
        """What an `InstallHint` says of a model that no wheel has, if there is such a hint."""
        hints = self._hints("model", architecture)
        return next((hint.unsupported for hint in hints if hint.unsupported), None)

    def load(self, path: str, settings: ModelSettings | None = None) -> Any:
        """Import the code that a record names. An error names the record's plugin."""
        try:
            return configured(path, settings)
        except FAILURES as error:
            raise StartupError(
                self.explain(path, PluginError.of(f"importing {path}", error))
            ) from None

    def owner(self, path: str) -> Plugin | None:
        """The plugin that declares a record with this path."""
        for plugin in self.plugins:
            records = (record for each in plugin.declarations.values() for record in each)
            if any(path in paths_in(record) for record in records):
                return plugin
        return None

    def explain(self, path: str, fault: PluginError) -> str:
        plugin = self.owner(path)
        return plugin.explain(plugin.path_errors.get(path, fault)) if plugin else str(fault)

    def overrides(self, plugin: Plugin) -> Iterator[tuple[str, Plugin]]:
        """The names that the plugin overrides, each with the plugin that first declared it."""
        for kind in plugin.declarations.keys() - {"settings"}:
            names = {record.name for record in plugin.records(kind) if record.override}
            for other in self.plugins:
                theirs = (record for record in other.records(kind) if not record.override)
                yield from ((record.name, other) for record in theirs if record.name in names)

    def inventory(self) -> list[str]:
        """The loaded plugins and their versions, for checking that all ranks have the same."""
        selected = (plugin for plugin in self.plugins if not plugin.disabled)
        return [f"{p.name} ({p.distribution}{', broken' * bool(p.error)})" for p in selected]

    def faults(self) -> str:
        """Sentences to append to a "not found" error, since a plugin's absence may be its cause."""
        faults = "".join(f" {p.explain(fault)}" for p in self.plugins for fault in p.errors())
        for option in ("--plugins", "--disable-plugin"):
            if absent := [str(plugin) for plugin in self.plugins if plugin.disabled == option]:
                faults += f" {option} leaves out {', '.join(absent)}."
        return faults

    def _hints(self, kind: str, name: str) -> Iterator[InstallHint]:
        hints = self._named("install_hints").values()
        return (hint for hint in hints if hint.kind == kind and fnmatchcase(name, hint.pattern))

    def _named(self, *kinds: str) -> dict[str, Any]:
        records = (r for kind in kinds for plugin in self.plugins for r in plugin.records(kind))
        return {r.name: r for r in sorted(records, key=lambda record: record.override)}


def _load_order(plugin: Plugin) -> tuple[bool, bool, str, str]:
    """Core's own plugins load first, so that they win a name conflict."""
    wheel = plugin.wheel
    return wheel != ROOT_WHEEL, not wheel.startswith(ROOT_WHEEL), plugin.name, wheel


def _disabling_option(plugin: Plugin, selection: PluginSelection) -> str | None:
    if (plugin.name, plugin.wheel) == (ESSENTIAL, ROOT_WHEEL):
        return None
    if any(map(plugin.is_named, selection.disable_plugin)):
        return "--disable-plugin"
    if selection.plugins is None or plugin.wheel == ROOT_WHEEL:
        return None
    return None if any(map(plugin.is_named, selection.plugins)) else "--plugins"
