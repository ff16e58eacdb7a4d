"""Makes a command's flags from its settings class, and reads them.

A flag outranks a `CORE_*` variable, which outranks the `--config` file.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from core.errors import StartupError, suggest
from core.plugins import Command, Registry
from core.settings import Settings
from core.settings.base import flag
from core.settings.files import read_settings


def parse_settings(command: Command, argv: Sequence[str], registry: Registry) -> Settings:
    kind: type[Settings] = resolve_name(command.settings)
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

    if path := values.pop("config", None):
        # One file may serve several commands, so each passes over the keys of the others.
        kinds = (resolve_name(each.settings) for each in registry.commands.values())
        known = {name for each in kinds for name in each.model_fields}
        for name, value in read_settings(Path(path).expanduser(), known).items():
            if name in kind.model_fields and not os.environ.get(f"CORE_{name.upper()}"):
                values.setdefault(name, value)
    return kind.create(**values)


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
