"""The base of every settings class, and the order in which its sources apply."""

import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from core.errors import StartupError, suggest
from core.settings.files import file_source

_config_file: ContextVar[Path | None] = ContextVar("config_file", default=None)
"""Carries the file from `resolve` to `settings_customise_sources`, whose signature is fixed."""
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
"""Kubernetes sets CORE_PORT to such an address in every pod, if there is a Service named `core`."""


def flag(field: str) -> str:
    """The flag of a field. `as_json` gives `--json`: a field `json` would shadow pydantic's."""
    return "--" + field.removeprefix("as_").replace("_", "-")


def explain(error: Any) -> str:
    """One of pydantic's error records as a phrase, with the value that caused it."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "extra_forbidden":
        return "is not an option here"
    phrase = error["msg"].removeprefix("Input ").removeprefix("Field ")
    if error["type"] == "missing":
        return f"is {phrase}"
    shown = ascii(error["input"])
    return f"{phrase}, not {shown if len(shown) <= 80 else shown[:77] + '...'}"


class Settings(BaseSettings):
    """The options of a command. A field's docstring is its help."""

    model_config = SettingsConfigDict(
        env_prefix="CORE_",
        env_ignore_empty=True,
        enable_decoding=False,  # fields parse their own text, from a flag or a variable alike
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    positional: ClassVar[str | None] = None
    """The field that may also be given without its flag."""

    short_flags: ClassVar[dict[str, str]] = {}

    help_groups: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Titles for `--help`, each with its fields. A subclass's groups add to its bases'."""

    _other_keywords: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self:
        """Validate `values` over the environment, raising StartupError for a bad one.

        `origins` says where a value came from, if not from its flag.
        """
        return resolve(cls, values, origins=origins)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """A flag or keyword outranks a variable, which outranks the `--config` file."""
        if isinstance(env_settings, EnvSettingsSource):
            env_settings.env_vars = {
                name: value
                for name, value in env_settings.env_vars.items()
                if not (name.endswith("_port") and _SERVICE_LINK.fullmatch(value or ""))
            }
        path = _config_file.get()
        file = [file_source(settings_cls, path)] if path else []
        return init_settings, env_settings, *file, dotenv_settings, file_secret_settings


S = TypeVar("S", bound=Settings)


def resolve(
    kind: type[S],
    values: Mapping[str, Any],
    config_file: Path | None = None,
    origins: Mapping[str, str] = {},
) -> S:
    """Build settings from the values, the environment and a file, or raise StartupError."""

    def origin(name: str, missing: bool) -> str:
        variable = f"CORE_{name.upper()}"
        if name in values or missing:
            return origins.get(name, flag(name))
        in_file = config_file and not os.environ.get(variable)
        return f"{config_file}: {flag(name)[2:]}" if in_file else variable

    token = _config_file.set(config_file)
    try:
        for name in values.keys() - kind.model_fields.keys() - set(kind._other_keywords):
            raise StartupError(f"There is no setting {name!r}.{suggest(name, kind.model_fields)}")
        return kind(**values)
    except ValidationError as failure:
        problems = []
        for error in failure.errors():
            name, *keys = [str(step) for step in error["loc"]] or [""]
            source = name and origin(name, error["type"] == "missing")
            problems.append(" ".join([source, *keys, explain(error)]).strip())
        raise StartupError("; ".join(problems)) from None
    finally:
        _config_file.reset(token)


class ReportSettings(Settings):
    """The options of a command that prints a report."""

    as_json: bool = False
    """Print JSON."""
