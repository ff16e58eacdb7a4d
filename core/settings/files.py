"""The file that `--config` names, as a pydantic-settings source."""

import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    TomlConfigSettingsSource,
    YamlConfigSettingsSource,
)

from core.errors import StartupError, suggest, summarize
from core.settings.text import read_text


def file_source(kind: type[BaseSettings], path: Path) -> PydanticBaseSettingsSource:
    """The file's values for the fields of `kind`. Its other keys may be for other commands."""
    return _TomlSource(kind, path) if _is_toml(path) else _YamlSource(kind, path)


def read_values(path: Path, names: Collection[str]) -> dict[str, Any]:
    """The file's values for those names. A key may be spelled as its flag is. Null means unset."""
    values = {}
    for key, stated in _parse(path).items():
        name, value = _field_value(key, stated, names)
        if name in values:
            raise StartupError(f"{path} sets {key!r} twice. Keep one.")
        values[name] = value
    return {name: value for name, value in values.items() if name in names and value is not None}


def check_keys(
    path: Path, known: Collection[str], may_be_unknown: Callable[[str], bool], advice: str
) -> None:
    """Refuse a missing file, which a source would skip, and any key that is not a known setting."""
    for key, value in _parse(path).items():
        name, _ = _field_value(key, value, known)
        if name not in known and not may_be_unknown(name):
            raise StartupError(
                f"{path}: there is no setting {key!r}.{suggest(name, known)}{advice}"
            )


class _FlagStyleKeys:
    """A mixin for file sources, which lets a key be spelled as its flag is."""

    def __init__(self, kind: type[BaseSettings], path: Path) -> None:
        self._fields = kind.model_fields
        super().__init__(kind, path)  # type: ignore[call-arg]

    def _read_file(self, file_path: Any) -> dict[str, Any]:
        return read_values(file_path, self._fields)


class _YamlSource(_FlagStyleKeys, YamlConfigSettingsSource):
    """The settings in a YAML file."""


class _TomlSource(_FlagStyleKeys, TomlConfigSettingsSource):
    """The settings in a TOML file."""


class _StrictYamlLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        """Leave decimals and dates as text for the field to parse: the name 1.10 is not 1.1."""
        for _, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if value.tag.endswith((":float", ":timestamp")):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


def _is_toml(path: Path) -> bool:
    if (suffix := path.suffix.lower()) not in (".yaml", ".yml", ".toml"):
        raise StartupError(f"--config takes a .yaml, .yml or .toml file, not {path}.")
    return suffix == ".toml"


def _parse(path: Path) -> dict[Any, Any]:
    is_toml, text = _is_toml(path), read_text(path)
    try:
        document = tomllib.loads(text) if is_toml else yaml.load(text, _StrictYamlLoader)
    except (ValueError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot parse {path}: {summarize(error)}") from None
    if not isinstance(document, dict | None):
        raise StartupError(f"{path} should hold keys with values, such as `max-model-len: 4096`.")
    return document or {}


def _field_value(key: Any, value: Any, fields: Collection[str]) -> tuple[str, Any]:
    """Turn `max-model-len` into `max_model_len`, and `no-NAME: true` into `NAME: false`."""
    name = str(key).removeprefix("--").replace("-", "_")
    if name not in fields and name.removeprefix("no_") in fields and isinstance(value, bool):
        return name.removeprefix("no_"), not value
    return name, value
