"""From what the user asked for to the settings and the plugins that an engine starts with."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from core import log
from core.errors import StartupError, suggest
from core.plugins.faults import FAILURES, Fault
from core.plugins.plugin import ROOT_WHEEL
from core.plugins.registry import ESSENTIAL, Registry
from core.settings import EngineSettings, ModelSettings, Settings
from core.settings.plugins import Selection

logger = logging.getLogger(__name__)


def configure(**keywords: Any) -> tuple[EngineSettings, Registry]:
    """For `LLM` and `AsyncLLM`."""
    registry = select(keywords)
    settings = create(EngineSettings, keywords, registry)
    assert isinstance(settings, EngineSettings)
    announce(settings, registry)
    return settings, registry


def select(values: Mapping[str, Any], origins: Mapping[str, str] = {}) -> Registry:
    """Discover the plugins that these values select, and refuse a name that is none's."""
    given = {name: values[name] for name in Selection.model_fields if name in values}
    selection = Selection.create(origins, **given)
    registry = Registry.discover(selection)
    known = sorted({plugin.name for plugin in registry.plugins})
    options = {"--plugins": selection.plugins or (), "--disable-plugin": selection.disable_plugin}
    for option, names in options.items():
        for name in names:
            if not any(plugin.answers_to(name) for plugin in registry.plugins):
                raise StartupError(
                    f"{option} names {name!r}, which is not installed; there are "
                    f"{', '.join(known)}.{suggest(name, known)}"
                )
    for plugin in registry.plugins:
        if not plugin.disabled and any(map(plugin.answers_to, selection.disable_plugin)):
            raise StartupError(
                f"Core cannot run without the plugin {ESSENTIAL} of {ROOT_WHEEL}. Drop it from "
                "--disable-plugin."
            )
    return registry


def plugin_fields(registry: Registry) -> set[str]:
    return {name for p in registry.plugins for kind in p.settings() for name in kind.model_fields}


def create(
    kind: type[Settings],
    values: Mapping[str, Any],
    registry: Registry,
    origins: Mapping[str, str] = {},
) -> Settings:
    """As `kind.create`, where the values may include plugins' settings.

    Those are all settled here, defaults too, so that no rank's own environment has a say.
    """
    if not issubclass(kind, ModelSettings):
        return kind.create(origins, **values)
    theirs = plugin_fields(registry)
    settings = kind.create(origins, **{k: v for k, v in values.items() if k in kind.model_fields})
    for names, known in (
        (values, {*theirs, *kind.model_fields}),
        (settings.plugin_settings, theirs),
    ):
        for name in names.keys() - known:
            raise StartupError(
                f"There is no setting {name!r}.{suggest(name, known)}{registry.faults()}"
            )
    given, settled = {**settings.plugin_settings, **values}, dict[str, Any]()
    for plugin in registry.plugins:
        for each in plugin.settings():
            try:
                own = each.create(origins, **{k: given[k] for k in each.model_fields if k in given})
                settled |= _portable(own)
            except FAILURES as error:
                if isinstance(error, StartupError):  # the value is at fault, not the plugin
                    raise
                fault = Fault.of(f"checking {each.__name__}", error)
                raise StartupError(plugin.blame(fault)) from None
    return settings.model_copy(update={"plugin_settings": settled} if settled else {})


def announce(settings: ModelSettings, registry: Registry) -> None:
    """Say what differs from a plain start, since the model may well run regardless."""
    log.configure(settings.log_level)
    wanted = settings.plugins or () if isinstance(settings, Selection) else ()
    for plugin in registry.plugins:
        if plugin.fault and any(map(plugin.answers_to, wanted)):
            raise StartupError(f"{plugin.blame(plugin.fault)} Or drop it from --plugins.")
        for fault in plugin.faults():
            advice = f"--disable-plugin {plugin.name} leaves it out."
            _log_once(logging.WARNING, f"{plugin.blame(fault)} {advice}")
        for name, loser in registry.overrides(plugin):
            _log_once(logging.INFO, f"The plugin {plugin} overrides {name} of {loser}.")


def _portable(settings: Settings) -> dict[str, Any]:
    values = settings.model_dump(mode="json", round_trip=True)
    again = type(settings)(**values)
    for name in values:
        if getattr(again, name) != getattr(settings, name):
            raise Fault(
                f"its setting {name} changes on its way to the ranks, as JSON",
                "Give it a plain type, and validators that leave their own result as it is.",
            )
    return values


@cache
def _log_once(level: int, message: str) -> None:
    """A command announces, and then so does the engine that it makes."""
    logger.log(level, "%s", message)
