"""Finds what a rank would refuse in a model's config, when no rank is going to start.

That means building the model, which needs torch. `core serve` bars torch from its own process, so
there the model is built in a child, of which this is the main module.
"""

import sys
from contextlib import suppress
from pkgutil import resolve_name

from core import log
from core.errors import StartupError, UnsupportedModelError
from core.ipc.process import Child, connect_to_parent
from core.loading.refusal import Obstacles, RefusalError
from core.loading.source import ModelSource
from core.plugins import Registry
from core.settings import EngineSettings

_CHECK = "core.loading.model:check_build"  # by name, since it imports torch
_Found = list[tuple[str, bool]]
"""Each obstacle's message, and whether it is one that no flag mends."""


def add_build_obstacles(
    obstacles: Obstacles, source: ModelSource, settings: EngineSettings, registry: Registry
) -> None:
    if sys.modules.get("torch", "not yet imported") is not None:
        obstacles.check(resolve_name(_CHECK), source, settings, registry)
        return
    child = Child[_Found]("core.loading.build_check", _Found)
    try:
        with suppress(EOFError):  # if the child fails, the obstacles that are known still stand
            child.channel.send((source, settings.model_dump_json()))
            for message, is_final in child.channel.receive():
                obstacles.add((UnsupportedModelError if is_final else StartupError)(message))
    finally:
        child.stop()


def _answer_parent() -> None:
    channel = connect_to_parent(tuple[ModelSource, str])
    source, settings_json = channel.receive()
    settings = EngineSettings.model_validate_json(settings_json)
    log.configure(settings.log_level, settings.log_format)
    found: list[StartupError] = []
    try:
        resolve_name(_CHECK)(source, settings, Registry.discover(settings))
    except StartupError as error:
        found = error.obstacles if isinstance(error, RefusalError) else [error]
    channel.send([(str(each), isinstance(each, UnsupportedModelError)) for each in found])


if __name__ == "__main__":
    _answer_parent()
