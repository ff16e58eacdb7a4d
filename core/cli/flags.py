"""Makes a command's flags from its settings class, and parses them."""

import argparse
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from core.cli.words import flag_of, hyphenate, lengthen, take_dotted
from core.errors import StartupError
from core.plugins import Command, Registry
from core.plugins.configuration import create, log_notes, plugin_fields, select
from core.plugins.faults import PluginError
from core.plugins.foreign import ForeignFlag, Translation, merged, translate
from core.plugins.plugin import settings_class
from core.settings import EngineSettings, ModelSettings, Settings
from core.settings.api1 import MOVED_TO_PLUGINS
from core.settings.base import flag
from core.settings.files import check_keys, read_values
from core.settings.plugins import PluginSelection
from core.settings.text import expand

Fields = Mapping[str, FieldInfo]
_PARSER_OPTIONS: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
"""A flag that is not given sets nothing, and none may be shortened."""
_TAKES: dict[str, dict[str, Any]] = {
    "nothing": {"action": argparse.BooleanOptionalAction},
    "value": {},
    "values": {"nargs": "+"},
    "optional value": {"nargs": "?", "const": True},
}
_COMMON = "common options"


def select_plugins(argv: Sequence[str]) -> Registry:
    """Plugins bring the commands and flags, so the options that select them are read first."""
    parser = argparse.ArgumentParser(
        "core", "core COMMAND [options]", **_PARSER_OPTIONS, add_help=False
    )
    parser.add_argument("--config")
    add_flags(parser, PluginSelection.model_fields)
    values = vars(parser.parse_known_args([*map(hyphenate, argv)])[0])
    path = values.pop("config", None)
    return select(values, expand(path) if path else None)


def parse_settings(command: Command, argv: Sequence[str], registry: Registry) -> Settings:
    kind = _settings_of(command, registry)
    if other := registry.commands.get(command.also_takes or ""):
        with suppress(StartupError):
            kind = type(kind.__name__, (kind, _settings_of(other, registry)), {})
    groups = {"choosing plugins": PluginSelection.model_fields}
    for plugin in registry.plugins if issubclass(kind, ModelSettings) else ():
        groups[f"options of the plugin {plugin}"] = {
            name: field
            for each in plugin.settings()
            for name, field in each.model_fields.items()
            if name not in kind.model_fields
        }
    names = {*kind.model_fields, *(name for fields in groups.values() for name in fields)}
    foreign = registry.foreign_flags if issubclass(kind, EngineSettings) else {}

    formats = [name for name, entry in registry.quant_formats.items() if entry.makes]
    parser = _parser(command, kind, groups, {"quantization": formats})
    values, unknown = _read_words(parser, argv, kind, names, foreign)
    problems = _unknown_flags(unknown, names, registry)
    if unknown and not problems:
        raise StartupError(f"Unexpected argument {unknown[0]!r}. --help shows the usage.")
    # An unknown flag's value may have been taken for the positional argument.
    positional, name = values.pop("positional", None), kind.positional or ""
    if positional and not problems and values.setdefault(name, positional) != positional:
        raise StartupError(
            f"Both {positional!r} and {flag(name)} {values[name]!r} were given. Keep one."
        )

    # One file or environment may serve several commands, so each ignores the others' keys.
    known = _all_names(registry)
    _warn_of_misspelt_variables(known)
    config_file = expand(path) if (path := values.pop("config", None)) else None
    if config_file:
        disabled = tuple(f"{p.name}_".replace("-", "_") for p in registry.plugins if p.disabled)

        def of_disabled_plugin(name: str) -> bool:
            return name.removeprefix("no_").startswith(disabled)

        keys = known | registry.foreign_flags.keys()
        check_keys(config_file, keys, of_disabled_plugin, registry.faults())
    for name in PluginSelection.model_fields.keys() - kind.model_fields.keys():
        values.pop(name, None)

    line = translate(values, foreign, names, flag)
    if config_file:
        _add_foreign_keys(line, config_file, foreign, names)
    problems += line.refusals
    try:
        settings = create(kind, line.values, registry, config_file)
    except StartupError as error:
        problems.append(str(error))
    if problems:
        raise StartupError(" ".join(problems))
    if isinstance(settings, ModelSettings):
        log_notes(line, settings)
    return settings


def _read_words(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    kind: type[Settings],
    own: Collection[str],
    foreign: Mapping[str, ForeignFlag],
) -> tuple[dict[str, Any], list[str]]:
    """The values by name, and the words that were not understood."""
    long_forms = {each.short: flag(name) for name, each in foreign.items() if each.short}
    long_forms |= {short: flag(name) for name, short in kind.short_flags.items()}
    words, objects = take_dotted([lengthen(hyphenate(word), long_forms) for word in argv])
    used = set(map(flag_of, words))
    for name, each in foreign.items():  # only those in use, since there are hundreds
        if name not in own and used & {flag(name), flag(f"no_{name}")}:
            parser.add_argument(flag(name), dest=name, help=argparse.SUPPRESS, **_TAKES[each.takes])
    arguments, unknown = parser.parse_known_args(words)
    values, by_flag = vars(arguments), {flag(name): name for name in (*own, *foreign)}
    for spelling, value in objects.items():
        if name := by_flag.get(spelling, ""):
            values[name] = merged(values.get(name), value)
        else:
            unknown.append(spelling)
    return values, unknown


def _unknown_flags(words: Sequence[str], own: Collection[str], registry: Registry) -> list[str]:
    """A sentence for each. It offers another flag only if this one looks like a typing slip."""
    sentences, flags = [], [flag(name) for name in own]
    for word in dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("-")):
        near = get_close_matches(word, flags, n=1, cutoff=0.85)
        sentences.append(f"There is no flag {word}.{f' Did you mean {near[0]}?' if near else ''}")
    return [*sentences, f"--help lists the flags.{registry.faults()}"] if sentences else []


def _add_foreign_keys(
    line: Translation, path: Path, foreign: Mapping[str, ForeignFlag], own: Collection[str]
) -> None:
    """Translate a file's keys too. What they stand for yields to flags and variables."""
    stated = read_values(path, {*own, *foreign})
    stated = {name: value for name, value in stated.items() if name not in line.values}
    file = translate(stated, foreign, own, lambda name: f"{path}: {flag(name)[2:]}")
    for name, value in file.values.items():
        if value != stated.get(name) and not os.environ.get(f"CORE_{name.upper()}"):
            line.values.setdefault(name, value)
    line.notes += file.notes
    line.refusals += file.refusals


def _settings_of(command: Command, registry: Registry) -> type[Settings]:
    try:
        return settings_class(command.settings, Settings)
    except PluginError as fault:
        raise StartupError(registry.explain(command.load, fault)) from None


def _all_names(registry: Registry) -> set[str]:
    names = {*PluginSelection.model_fields, *plugin_fields(registry), *MOVED_TO_PLUGINS}
    for command in registry.commands.values():
        with suppress(StartupError):
            names |= _settings_of(command, registry).model_fields.keys()
    return names


def _warn_of_misspelt_variables(known: set[str]) -> None:
    variables = {f"CORE_{name.upper()}" for name in known}
    for name in sorted(os.environ.keys() - variables):
        if name.startswith("CORE_") and (near := get_close_matches(name, variables, 1, 0.88)):
            print(f"{name!a} is not a setting. Did you mean {near[0]}?", file=sys.stderr)


def _parser(
    command: Command,
    kind: type[Settings],
    groups: Mapping[str, Fields],
    installed: Mapping[str, Sequence[str]],
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"core {command.name}",
        usage=f"%(prog)s {f'[{kind.positional.upper()}] ' if kind.positional else ''}[options]",
        description=f"{command.help}.",
        epilog="Each option is also a variable: --max-model-len is CORE_MAX_MODEL_LEN. One key of "
        "a JSON option can be given as in --speculative-config.method ngram.",
        **_PARSER_OPTIONS,
    )
    if kind.positional:
        name = kind.positional
        parser.add_argument(
            "positional", nargs="?", metavar=name.upper(), help=f"The same as {flag(name)}."
        )
    parser.add_argument("--config", metavar="FILE", help="Options in a YAML or TOML file.")
    own = {k: v for k, v in kind.model_fields.items() if k not in PluginSelection.model_fields}
    subjects: dict[str, dict[str, FieldInfo]] = {_COMMON: {}}
    for base in reversed(kind.__mro__):
        for title, names in vars(base).get("help_groups", {}).items():
            subjects.setdefault(title, {}).update((n, own.pop(n)) for n in names if n in own)
    add_flags(parser, own, kind.short_flags, installed)
    for title, fields in {**subjects, **groups}.items():
        add_flags(parser.add_argument_group(title), fields, kind.short_flags, installed)
    return parser


def add_flags(
    parser: Any,
    fields: Fields,
    short_flags: Mapping[str, str] = {},
    installed: Mapping[str, Sequence[str]] = {},
) -> None:
    """`installed` has, by setting, the values that plugins provide, to list in its help."""
    for name, field in fields.items():
        short = [short_flags[name]] if name in short_flags else []
        choices = f" Installed: {', '.join(installed[name])}." if installed.get(name) else ""
        text = _help(field) + choices.replace("%", "%%")
        parser.add_argument(*short, flag(name), dest=name, help=text, **_argument_options(field))


def _help(field: FieldInfo) -> str:
    shown = field.default and field.default_factory is None and not field.is_required()
    default = "on" if field.default is True else field.default
    text = (field.description or "") + (f" Default: {default}." if shown else "")
    return text.replace("%", "%%")


def _argument_options(field: FieldInfo) -> dict[str, Any]:
    annotation = field.annotation
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(annotation) is Literal:
        return {"metavar": "|".join(map(str, get_args(annotation)))}
    if get_origin(annotation) is list:
        return {"metavar": "VALUE", "nargs": "+", "action": "extend"}
    if (
        field in PluginSelection.model_fields.values()
    ):  # one word, or it would take the model's name too
        return {"metavar": "NAME[,NAME]", "action": "append"}
    if annotation == dict[str, str]:
        return {"metavar": "KEY=VALUE", "action": "append"}
    return {"metavar": "VALUE"}
