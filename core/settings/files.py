"""Reading `--config FILE`."""

import codecs
import os
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from core.errors import StartupError, suggest, summarize


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would keep the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        """A setting that looks like a decimal or a date stays text, for its field to read: the
        name 1.10 is not 1.1."""
        for _, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if value.tag.endswith((":float", ":timestamp")):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


def expand(path: str | Path) -> Path:
    """As `Path.expanduser`, but a ~name that is nobody's stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with any line endings."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None


def read_settings(
    path: Path,
    known: Collection[str],
    excused: Callable[[str], bool] = lambda name: False,
    advice: str = "",
) -> dict[str, Any]:
    """The file's values by field name. Keys may have hyphens or underscores; null means unset.

    A key that is neither known nor excused is an error, which ends with the advice.
    """
    suffix = path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".toml"):
        raise StartupError(f"--config takes a .yaml, .yml or .toml file, not {path}.")
    text = read_text(path)
    try:
        document = tomllib.loads(text) if suffix == ".toml" else yaml.load(text, _Loader)
    except (ValueError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot parse {path}: {summarize(error)}") from None
    if not isinstance(document, dict | None):
        raise StartupError(f"{path} should hold keys with values, such as `max-model-len: 4096`.")

    values = {}
    for key, value in (document or {}).items():
        name = str(key).removeprefix("--").replace("-", "_")
        if name not in known and name.removeprefix("no_") in known and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in known:
            if excused(name):
                continue
            raise StartupError(
                f"{path}: there is no setting {key!r}.{suggest(name, known)}{advice}"
            )
        if name in values:
            raise StartupError(f"{path} sets {key!r} twice. Keep one.")
        values[name] = value
    return {name: value for name, value in values.items() if value is not None}
