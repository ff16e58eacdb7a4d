"""Makes a command's flags from its settings class, and reads them.

A flag outranks a `CORE_*` variable, which outranks the `--config` file.
"""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from core.errors import StartupError, suggest
from core.plugins import Command, Registry
from core.plugins.configuration import create, plugin_fields, select
from core.plugins.faults import Fault
from core.plugins.plugin import settings_class
from core.settings import ModelSettings, Settings
from core.settings.base import flag
from core.settings.files import expand, read_settings
from core.settings.plugins import Selection

Fields = Mapping[str, FieldInfo]
_EXACT: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
"""A flag that is not given sets nothing, and none may be shortened."""


def select_plugins(argv: Sequence[str]) -> Registry:
    """Plugins bring the commands and flags, so the options that select them are read first."""
    parser = argparse.ArgumentParser("core", "core COMMAND [options]", **_EXACT, add_help=False)
    parser.add_argument("--config")
    add_flags(parser, Selection.model_fields)
    values = vars(parser.parse_known_args([*map(hyphenate, argv)])[0])
    path = values.pop("config", None)
    read = read_settings(expand(path), Selection.model_fields, lambda _: True) if path else {}
    return select(values, _merge(values, read, path))


def parse_settings(command: Command, argv: Sequence[str], registry: Registry) -> Settings:
    kind = _settings_of(command, registry)
    if other := registry.commands.get(command.also_takes or ""):
        with suppress(StartupError):
            kind = type(kind.__name__, (kind, _settings_of(other, registry)), {})
    groups = {"choosing plugins": Selection.model_fields}
    for plugin in registry.plugins if issubclass(kind, ModelSettings) else ():
        groups[f"options of the plugin {plugin}"] = {
            name: field
            for each in plugin.settings()
            for name, field in each.model_fields.items()
            if name not in kind.model_fields
        }
    names = {*kind.model_fields, *(name for fields in groups.values() for name in fields)}

    parser = _parser(command, kind, groups)
    arguments, unknown = parser.parse_known_args([*map(hyphenate, argv)])
    values = vars(arguments)
    for word in unknown:
        name = word.partition("=")[0]
        if name.startswith("-"):
            advice = suggest(name, map(flag, names)) or " --help lists them."
            raise StartupError(f"There is no flag {name}.{advice}{registry.faults()}")
    if unknown:
        raise StartupError(f"Unexpected argument {unknown[0]!r}. --help shows the usage.")
    positional, name = values.pop("positional", None), kind.positional or ""
    if positional and values.setdefault(name, positional) != positional:
        raise StartupError(
            f"Both {positional!r} and {flag(name)} {values[name]!r} were given. Keep one."
        )

    # One file or environment may serve several commands, so each passes over the others' keys.
    known, origins = _all_names(registry), {}
    _warn_of_misspelt_variables(known)
    if path := values.pop("config", None):
        absent = tuple(f"{p.name}_".replace("-", "_") for p in registry.plugins if p.disabled)
        read = read_settings(
            expand(path),
            known,
            lambda name: name.removeprefix("no_").startswith(absent),
            registry.faults(),
        )
        origins = _merge(values, {k: v for k, v in read.items() if k in names}, path)
    for name in Selection.model_fields.keys() - kind.model_fields.keys():
        values.pop(name, None)
    return create(kind, values, registry, origins)


def _settings_of(command: Command, registry: Registry) -> type[Settings]:
    try:
        return settings_class(command.settings, Settings)
    except Fault as fault:
        raise StartupError(registry.blame(command.load, fault)) from None


def _all_names(registry: Registry) -> set[str]:
    names = {*Selection.model_fields, *plugin_fields(registry)}
    for command in registry.commands.values():
        with suppress(StartupError):
            names |= _settings_of(command, registry).model_fields.keys()
    return names


def _merge(values: dict[str, Any], read: Mapping[str, Any], path: str) -> dict[str, str]:
    """Add what only the file sets, and say where each of those came from."""
    origins = {}
    for name, value in read.items():
        if name not in values and not os.environ.get(f"CORE_{name.upper()}"):
            values[name], origins[name] = value, f"{path}: {flag(name)[2:]}"
    return origins


def _warn_of_misspelt_variables(known: set[str]) -> None:
    variables = {f"CORE_{name.upper()}" for name in known}
    for name in sorted(os.environ.keys() - variables):
        if name.startswith("CORE_") and (near := get_close_matches(name, variables, 1, 0.88)):
            print(f"{name!a} is not a setting. Did you mean {near[0]}?", file=sys.stderr)


def hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _parser(
    command: Command, kind: type[Settings], groups: Mapping[str, Fields]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"core {command.name}",
        usage=f"%(prog)s {f'[{kind.positional.upper()}] ' if kind.positional else ''}[options]",
        description=f"{command.help}.",
        epilog="Each option is also a variable: --max-model-len is CORE_MAX_MODEL_LEN.",
        **_EXACT,
    )
    if kind.positional:
        name = kind.positional
        parser.add_argument(
            "positional", nargs="?", metavar=name.upper(), help=f"The same as {flag(name)}."
        )
    parser.add_argument("--config", metavar="FILE", help="Options in a YAML or TOML file.")
    own = {k: v for k, v in kind.model_fields.items() if k not in Selection.model_fields}
    add_flags(parser, own, kind.short_flags)
    for title, fields in groups.items():
        add_flags(parser.add_argument_group(title), fields)
    return parser


def add_flags(parser: Any, fields: Fields, short_flags: Mapping[str, str] = {}) -> None:
    for name, field in fields.items():
        short = [short_flags[name]] if name in short_flags else []
        parser.add_argument(*short, flag(name), dest=name, help=_help(field), **_shape(field))


def _help(field: FieldInfo) -> str:
    shown = field.default and field.default_factory is None and not field.is_required()
    default = "on" if field.default is True else field.default
    text = (field.description or "") + (f" Default: {default}." if shown else "")
    return text.replace("%", "%%")


def _shape(field: FieldInfo) -> dict[str, Any]:
    annotation = field.annotation
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(annotation) is Literal:
        return {"metavar": "|".join(map(str, get_args(annotation)))}
    if get_origin(annotation) is list:
        return {"metavar": "VALUE", "nargs": "+", "action": "extend"}
    if field in Selection.model_fields.values():  # one word, lest it swallow the model's name
        return {"metavar": "NAME[,NAME]", "action": "append"}
    if annotation == dict[str, str]:
        return {"metavar": "KEY=VALUE", "action": "append"}
    return {"metavar": "VALUE"}
