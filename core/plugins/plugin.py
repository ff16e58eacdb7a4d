"""One installed plugin: what it declares, or why it declares nothing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, Self

from core.plugins.entry import paths_in, read_declarations
from core.plugins.faults import FAILURES, PluginError
from core.plugins.paths import check_path
from core.settings import PluginSettings, Settings

ROOT_WHEEL = "core-llm"
KERNELS = ("kernels", "attention_backends")


@dataclass(frozen=True)
class Plugin:
    """An installed plugin, with its declarations or the reason that it has none."""

    name: str
    distribution: str
    """The name and version of the wheel that it came in."""
    declarations: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    error: PluginError | None = None
    """Why it is broken. A broken plugin declares nothing."""
    path_errors: Mapping[str, PluginError] = field(default_factory=dict)
    """Its `module:attribute` paths that name nothing. The rest of the plugin works."""
    disabled: str | None = None
    """The option that left it out. It was never imported."""
    package: str = ""
    """The top-level package that its entry point names."""

    def __str__(self) -> str:
        return f"{self.name} ({self.distribution})"

    @classmethod
    def from_entry_point(cls, point: EntryPoint) -> Self:
        """The plugin before it is imported."""
        dist = point.dist
        distribution = f"{dist.name} {dist.version}" if dist else point.value
        return cls(point.name, distribution, package=re.split(r"[.:]", point.value)[0].strip())

    def loaded(self, point: EntryPoint) -> Self:
        try:
            declarations = read_declarations(point)
            for entry in declarations.get("settings", ()):
                _check_defaults(settings_class(entry.load, PluginSettings))
        except FAILURES as error:
            return self.broken(PluginError.of("loading it", error))
        paths = (p for records in declarations.values() for r in records for p in paths_in(r))
        fix = "Correct the path in the plugin, or reinstall it."
        path_errors = {
            path: PluginError(f"it names {path}, but {why}", fix)
            for path in dict.fromkeys(paths)
            if (why := check_path(path))
        }
        return replace(self, declarations=MappingProxyType(declarations), path_errors=path_errors)

    def broken(self, error: PluginError) -> Self:
        return replace(self, declarations={}, path_errors={}, error=error)

    @property
    def wheel(self) -> str:
        return _canonical(self.distribution.partition(" ")[0])

    def is_named(self, name: str) -> bool:
        return _canonical(name) in (_canonical(self.name), self.wheel)

    def records(self, kind: str) -> Iterator[Any]:
        """Its records of one kind, without those whose path is wrong.

        Platforms and kernels stay, so that the automatic choice can report why it skipped them.
        """
        for record in self.declarations.get(kind, ()):
            if kind in ("platforms", *KERNELS) or self.path_errors.keys().isdisjoint(
                paths_in(record)
            ):
                yield record

    def settings(self) -> list[type[PluginSettings]]:
        return [resolve_name(entry.load) for entry in self.records("settings")]

    def errors(self) -> list[PluginError]:
        """All that is known to be wrong with it."""
        return [self.error] if self.error else list(self.path_errors.values())

    def all_errors(self) -> list[PluginError]:
        """`errors`, and those found by importing its commands' settings, which engines skip."""
        errors = self.errors()
        for command in self.records("commands"):
            try:
                settings_class(command.settings, Settings)
            except PluginError as error:
                errors.append(error)
        return errors

    def explain(self, error: PluginError) -> str:
        return f"The plugin {self} is {'broken' if self.error else 'partly broken'}: {error}"


def settings_class(path: str, base: type[Settings]) -> type[Settings]:
    try:
        kind = resolve_name(path)
        if not isinstance(kind, type) or not issubclass(kind, base):
            raise PluginError(
                f"{path} is not a {base.__name__}", f"Derive it from core.settings.{base.__name__}."
            )
        kind.model_rebuild()  # which raises for an annotation that names nothing
    except FAILURES as error:
        raise PluginError.of(f"importing the settings {path}", error) from None
    if reserved := kind.model_fields.keys() & {"config", "help"}:
        raise PluginError(
            f"{path} has a setting {min(reserved)}, which is Core's flag", "Rename it."
        )
    return kind


def _check_defaults(kind: type[Settings]) -> None:
    """Every start reads these, whether or not it uses the plugin."""
    defaults: dict[str, Any] = {}
    for name, each in kind.model_fields.items():
        if each.is_required():
            raise PluginError(f"its setting {name} has no default", "Give it one, such as None.")
        defaults[name] = each.get_default(call_default_factory=True, validated_data=defaults)
    try:
        kind(**defaults).model_dump_json()
    except FAILURES as error:
        raise PluginError.of(f"checking the defaults of {kind.__name__}", error) from None


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
