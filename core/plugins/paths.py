"""Following a `"module:attribute"` path, and checking one without importing what it names."""

import inspect
import re
import symtable
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from core.errors import suggest, summarize
from core.plugins.environment import find_module
from core.settings import ModelSettings, PluginSettings

PATH = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+(\.(?!\d)\w+)*")
_DYNAMIC_NAMES = re.compile(r"import \*|^def __getattr__|\b(globals|vars|setattr|exec)\(", re.M)


def configured(path: str, settings: ModelSettings | None) -> Any:
    """The code at the path, given its plugin's settings if it has a parameter for them."""
    code = resolve_name(path)
    try:
        kind = inspect.signature(code).parameters["settings"].annotation
    except (KeyError, TypeError, ValueError):
        return code
    if isinstance(kind, str):
        kind = getattr(inspect.getmodule(code), kind, None)
    if settings and isinstance(kind, type) and issubclass(kind, PluginSettings):
        return partial(code, settings=kind.of(settings))
    return code


def check_path(path: str) -> str | None:
    """Why the path cannot be imported, judged from the source. None if it may be right."""
    module, _, attribute = path.partition(":")
    name = attribute.partition(".")[0]
    if hasattr(sys.modules.get(module), name):
        return None
    try:
        source = read_source(module)
    except ModuleNotFoundError:
        return f"there is no module {module}"
    if source is None or re.search(rf"^(class |def ){name}\b|^{name} =", source, re.M):
        return None
    try:
        names = [s.get_name() for s in symtable.symtable(source, module, "exec").get_symbols()]
    except (SyntaxError, ValueError) as error:
        return summarize(error)
    if name in names or _DYNAMIC_NAMES.search(source):
        return None
    return f"{module} has no {name}.{suggest(name, names)}".rstrip(".")


def read_source(module: str) -> str | None:
    """The module's source. None if it has none, or cannot be found without importing."""
    spec, steps = None, module.split(".")
    for depth in range(1, len(steps) + 1):
        name, folders = ".".join(steps[:depth]), spec and spec.submodule_search_locations
        try:
            spec = _find(name, folders) if folders or depth == 1 else None
        except Exception:  # as for a namespace package whose parent is not imported
            return None
        if not spec:
            raise ModuleNotFoundError(name)
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        return None
    try:
        return decode_source(Path(spec.origin).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def _find(name: str, folders: list[str] | None) -> ModuleSpec | None:
    if module := sys.modules.get(name):
        return module.__spec__ or ModuleSpec(name, None, is_package=True)
    return find_module(name, folders)
