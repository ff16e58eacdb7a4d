"""One installed plugin: what it declares, or why it declares nothing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, Self

from core.plugins.entry import paths_in, read_declarations
from core.plugins.faults import FAILURES, Fault
from core.plugins.paths import dead_end
from core.settings import PluginSettings, Settings

ROOT_WHEEL = "core-llm"
KERNELS = ("kernels", "attention_backends")


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    """With its version."""
    declarations: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    fault: Fault | None = None
    """Why it is broken. A broken plugin declares nothing."""
    flaws: Mapping[str, Fault] = field(default_factory=dict)
    """By path, those of its paths that lead nowhere. The rest of the plugin works."""
    disabled: str | None = None
    """The option that left it out. It was never imported."""

    def __str__(self) -> str:
        return f"{self.name} ({self.distribution})"

    @classmethod
    def at(cls, point: EntryPoint) -> Self:
        """Not yet imported."""
        dist = point.dist
        return cls(point.name, f"{dist.name} {dist.version}" if dist else point.value)

    def loaded(self, point: EntryPoint) -> Self:
        try:
            declarations = read_declarations(point)
            for entry in declarations.get("settings", ()):
                _check_defaults(settings_class(entry.load, PluginSettings))
        except FAILURES as error:
            return self.broken(Fault.of("loading it", error))
        paths = (p for records in declarations.values() for r in records for p in paths_in(r))
        fix = "Correct the path in the plugin, or reinstall it."
        flaws = {
            path: Fault(f"it names {path}, but {why}", fix)
            for path in dict.fromkeys(paths)
            if (why := dead_end(path))
        }
        return replace(self, declarations=MappingProxyType(declarations), flaws=flaws)

    def broken(self, fault: Fault) -> Self:
        return replace(self, declarations={}, flaws={}, fault=fault)

    @property
    def wheel(self) -> str:
        return _canonical(self.distribution.partition(" ")[0])

    def answers_to(self, name: str) -> bool:
        return _canonical(name) in (_canonical(self.name), self.wheel)

    def records(self, kind: str) -> Iterator[Any]:
        """Those on offer. One whose path is wrong is withheld, unless it is a platform or a kernel:
        those are chosen automatically, and the choice has to say why it could not take them."""
        for record in self.declarations.get(kind, ()):
            if kind in ("platforms", *KERNELS) or self.flaws.keys().isdisjoint(paths_in(record)):
                yield record

    def settings(self) -> list[type[PluginSettings]]:
        return [resolve_name(entry.load) for entry in self.records("settings")]

    def faults(self) -> list[Fault]:
        """All that is known to be wrong with it."""
        return [self.fault] if self.fault else list(self.flaws.values())

    def audit(self) -> list[Fault]:
        """As `faults`, after importing its commands' settings, which an engine has no need of."""
        faults = self.faults()
        for command in self.records("commands"):
            try:
                settings_class(command.settings, Settings)
            except Fault as fault:
                faults.append(fault)
        return faults

    def blame(self, fault: Fault) -> str:
        return f"The plugin {self} is {'broken' if self.fault else 'partly broken'}: {fault}"


def settings_class(path: str, base: type[Settings]) -> type[Settings]:
    try:
        kind = resolve_name(path)
        if not isinstance(kind, type) or not issubclass(kind, base):
            raise Fault(
                f"{path} is not a {base.__name__}", f"Derive it from core.settings.{base.__name__}."
            )
        kind.model_rebuild()  # which raises for an annotation that names nothing
    except FAILURES as error:
        raise Fault.of(f"importing the settings {path}", error) from None
    if reserved := kind.model_fields.keys() & {"config", "help"}:
        raise Fault(f"{path} has a setting {min(reserved)}, which is Core's flag", "Rename it.")
    return kind


def _check_defaults(kind: type[Settings]) -> None:
    """Every start reads these, whether or not it uses the plugin."""
    defaults: dict[str, Any] = {}
    for name, each in kind.model_fields.items():
        if each.is_required():
            raise Fault(f"its setting {name} has no default", "Give it one, such as None.")
        defaults[name] = each.get_default(call_default_factory=True, validated_data=defaults)
    try:
        kind(**defaults).model_dump_json()
    except FAILURES as error:
        raise Fault.of(f"checking the defaults of {kind.__name__}", error) from None


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
