"""Finds the installed plugins and gathers what they declare."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from types import MappingProxyType
from typing import Any, Self

import pluggy

from core.errors import CoreError, suggest, summarize
from core.plugins.declarations import (
    Command,
    Kernel,
    ModelEntry,
    OutputParserEntry,
    PlatformEntry,
    QuantFormatEntry,
)
from core.plugins.hooks import DECLARES, Hooks

GROUP = "core.plugins"


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    declarations: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    fault: str | None = None
    """Why it is broken. A broken plugin declares nothing."""


@dataclass(frozen=True)
class Registry:
    plugins: tuple[Plugin, ...]

    @classmethod
    def discover(cls, points: Iterable[EntryPoint] | None = None) -> Self:
        points = entry_points(group=GROUP) if points is None else points
        plugins: list[Plugin] = []
        # Core's own come first, so a newcomer is the one refused for taking a name.
        for point in sorted(points, key=lambda p: (not _origin(p).startswith("core-llm"), p.name)):
            try:
                declarations = _call_hooks(point.load())
                _check_names(declarations, plugins)
                plugins.append(Plugin(point.name, _origin(point), MappingProxyType(declarations)))
            except Exception as error:
                plugins.append(Plugin(point.name, _origin(point), fault=summarize(error)))
        return cls(tuple(plugins))

    @property
    def platforms(self) -> Mapping[str, PlatformEntry]:
        return self._named("platforms")

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return (*self._named("kernels").values(), *self._named("attention_backends").values())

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

    def inventory(self) -> list[str]:
        """Equal wherever the same plugins are at work."""
        return [f"{p.name} ({p.distribution}{', broken' * bool(p.fault)})" for p in self.plugins]

    def faults(self) -> str:
        """Sentences to append to a "not found" error, since a broken plugin may be its cause."""
        return "".join(
            f" The plugin {plugin.name} ({plugin.distribution}) is broken: {plugin.fault}."
            for plugin in self.plugins
            if plugin.fault
        )

    def _named(self, kind: str) -> dict[str, Any]:
        return {item.name: item for p in self.plugins for item in p.declarations.get(kind, ())}


def _origin(point: EntryPoint) -> str:
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.value


def _call_hooks(module: object) -> dict[str, tuple[Any, ...]]:
    # A manager per plugin, so that each declaration and each failure has a known owner.
    manager = pluggy.PluginManager("core")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    known = [f"core_{kind}" for kind in DECLARES]
    for caller in manager.get_hookcallers(module) or ():
        if caller.name not in known:
            raise CoreError(f"there is no hook {caller.name}.{suggest(caller.name, known)}")

    declarations = {}
    for kind, record in DECLARES.items():
        results = getattr(manager.hook, f"core_{kind}")()
        items = tuple(item for result in results for item in result)
        if not all(isinstance(item, record) for item in items):
            raise CoreError(f"core_{kind} must return {record.__name__} records")
        if items:
            declarations[kind] = items
    return declarations


def _check_names(declarations: Mapping[str, tuple[Any, ...]], earlier: list[Plugin]) -> None:
    for plugin in earlier:
        for kind, items in declarations.items():
            theirs = {item.name for item in plugin.declarations.get(kind, ())}
            for name in theirs & {item.name for item in items}:
                raise CoreError(f"{name} is already among the {kind} of {plugin.distribution}")
