"""Imports one plugin's entry module and calls its hooks. Any problem raises `PluginError`."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from importlib.metadata import EntryPoint
from typing import Any

import pluggy

import core
from core.errors import suggest
from core.plugins.faults import FAILURES, PluginError
from core.plugins.hooks import API_VERSION, DECLARES, Hooks
from core.plugins.paths import PATH, read_source

_HOOKS = [f"core_{kind}" for kind in DECLARES]
_PATH_FIELDS = (
    "load",
    "load_model",
    "read_config",
    "repack",
    "reads",
    "makes",
    "arguments",
    "settings",
    "write_config",
    "write_tokenizer",
    "prompt_format",
    "processor",
    "tower",
)
_TYPES = {
    "name": str,
    "priority": int,
    "order": int,
    "platforms": tuple,
    "targets": tuple,
    "devices": tuple,
}


def read_declarations(point: EntryPoint) -> dict[str, tuple[Any, ...]]:
    """The plugin's records, by kind."""
    try:
        module = point.load()
    except FAILURES as error:
        # One that was written for a later Core most likely failed on a name that this one lacks.
        _refuse_newer(_written_version(point))
        raise PluginError.of(f"importing {point.value}", error) from None
    _check_version(module, point)
    _check_hooks(module)

    # A manager per plugin, so that each declaration and each failure has a known owner.
    manager = pluggy.PluginManager("core")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    return {kind: records for kind in DECLARES if (records := _call(manager, kind))}


def paths_in(record: Any) -> Iterator[str]:
    return (path for name in _PATH_FIELDS if (path := getattr(record, name, None)) is not None)


def _written_version(point: EntryPoint) -> int:
    with suppress(*FAILURES):
        source = read_source(point.module) or ""
        if match := re.search(r"^CORE_API\s*(?::[^=\n]+)?=\s*(\d+)", source, re.M):
            return int(match[1])
    return 0


def _refuse_newer(version: int) -> None:
    if version > API_VERSION:
        raise PluginError(
            f"it needs plugin API {version}, and Core {core.__version__} has API {API_VERSION}",
            "Upgrade Core, or install an older release of the plugin.",
        )


def _check_version(module: object, point: EntryPoint) -> None:
    if inspect.isroutine(module) or inspect.isclass(module):
        raise PluginError(
            f"its entry point names {point.value}, which is not a module",
            f'In pyproject.toml, write {point.name} = "{point.module}".',
        )
    version, line = getattr(module, "CORE_API", None), f"`CORE_API = {API_VERSION}`"
    if version is None:
        raise PluginError("it declares no API version", f"Add {line} to {point.value}.")
    if type(version) is not int or version < 1:
        raise PluginError(f"its CORE_API is {version!r}", f"Write a whole number, as in {line}.")
    _refuse_newer(version)


def _check_hooks(module: object) -> None:
    for name, function in inspect.getmembers(module, inspect.isroutine):
        if options := getattr(function, "core_impl", None):  # hookimpl's mark
            if (hook := options.get("specname") or name) not in _HOOKS:
                advice = suggest(hook, _HOOKS) or f"The hooks are {', '.join(_HOOKS)}."
                raise PluginError(f"there is no hook {hook}", advice.strip())
            if inspect.signature(function).parameters:
                raise PluginError(f"{name} has parameters", "Remove them: hooks take none.")
        elif name.startswith("core_") and (near := get_close_matches(name, _HOOKS, 1, 0.85)):
            rename = f", and name it {near[0]}" if near[0] != name else ""
            raise PluginError(
                f"{name} is not marked as a hook", f"Put core.plugins' @hookimpl above it{rename}."
            )


def _call(manager: pluggy.PluginManager, kind: str) -> tuple[Any, ...]:
    hook, expected = f"core_{kind}", DECLARES[kind]
    fix = f"It must return {expected.__name__} records in a list, or yield them."
    records: list[Any] = []
    try:
        for result in getattr(manager.hook, hook)():
            if not isinstance(result, Iterable):
                raise PluginError(f"{hook} returned a bare {type(result).__name__}", fix)
            records += result
    except FAILURES as error:
        raise PluginError.of(hook, error) from None
    for record in records:
        if not isinstance(record, expected):
            raise PluginError(f"{hook} gave a {type(record).__name__}", fix)
        _check_fields(hook, record)
    return tuple(records)


def _check_fields(hook: str, record: Any) -> None:
    """Check the fields that are compared across plugins, where one bad value would break all."""
    for path in paths_in(record):
        if not isinstance(path, str) or not PATH.fullmatch(path):
            raise PluginError(
                f"{hook} names its code as {path!r}", 'Write a "module:attribute" string.'
            )
    for name, kind in _TYPES.items():
        if hasattr(record, name) and not isinstance(value := getattr(record, name), kind):
            raise PluginError(
                f"{hook} gives {name}={value!r}", f"Its type should be {kind.__name__}."
            )
