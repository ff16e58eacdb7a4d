"""Makes a command's flags from its settings class, and reads them.

A flag outranks a `CORE_*` variable, which outranks the `--config` file.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from core.errors import StartupError, suggest
from core.plugins import Command, Registry
from core.settings import Settings
from core.settings.base import flag
from core.settings.files import expand, read_settings


def parse_settings(command: Command, argv: Sequence[str], registry: Registry) -> Settings:
    kind: type[Settings] = resolve_name(command.settings)
    if other := registry.commands.get(command.also_takes or ""):
        kind = type(kind.__name__, (kind, resolve_name(other.settings)), {})
    arguments, unknown = _parser(command, kind).parse_known_args([*map(_hyphenate, argv)])
    values = vars(arguments)
    for word in unknown:
        name = word.partition("=")[0]
        if name.startswith("-"):
            advice = suggest(name, map(flag, kind.model_fields)) or " --help lists them."
            raise StartupError(f"There is no flag {name}.{advice}")
    if unknown:
        raise StartupError(f"Unexpected argument {unknown[0]!r}. --help shows the usage.")
    positional, name = values.pop("positional", None), kind.positional or ""
    if positional and values.setdefault(name, positional) != positional:
        raise StartupError(
            f"Both {positional!r} and {flag(name)} {values[name]!r} were given. Keep one."
        )

    # One file or environment may serve several commands, so each passes over the others' keys.
    kinds = (resolve_name(each.settings) for each in registry.commands.values())
    known = {name for each in kinds for name in each.model_fields}
    _warn_of_misspelt_variables(known)
    origins = {}
    if path := values.pop("config", None):
        for name, value in read_settings(expand(path), known).items():
            given = name in values or os.environ.get(f"CORE_{name.upper()}")
            if name in kind.model_fields and not given:
                values[name], origins[name] = value, f"{path}: {flag(name)[2:]}"
    return kind.create(origins, **values)


def _warn_of_misspelt_variables(known: set[str]) -> None:
    variables = {f"CORE_{name.upper()}" for name in known}
    for name in sorted(os.environ.keys() - variables):
        if name.startswith("CORE_") and (near := get_close_matches(name, variables, 1, 0.88)):
            print(f"{name!a} is not a setting. Did you mean {near[0]}?", file=sys.stderr)


def _hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _parser(command: Command, kind: type[Settings]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"core {command.name}",
        usage=f"%(prog)s {f'[{kind.positional.upper()}] ' if kind.positional else ''}[options]",
        description=f"{command.help}.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    if kind.positional:
        name = kind.positional
        parser.add_argument(
            "positional", nargs="?", metavar=name.upper(), help=f"The same as {flag(name)}."
        )
    if kind.model_fields:
        parser.add_argument("--config", metavar="FILE", help="Options in a YAML or TOML file.")
        parser.epilog = "Each option is also a variable: --max-model-len is CORE_MAX_MODEL_LEN."
    for name, field in kind.model_fields.items():
        short = [kind.short_flags[name]] if name in kind.short_flags else []
        parser.add_argument(*short, flag(name), dest=name, help=_help(field), **_shape(field))
    return parser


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
        return {"metavar": "|".join(get_args(annotation))}
    if get_origin(annotation) is list:
        return {"metavar": "VALUE", "nargs": "+", "action": "extend"}
    if annotation == dict[str, str]:
        return {"metavar": "KEY=VALUE", "action": "append"}
    return {"metavar": "VALUE"}
