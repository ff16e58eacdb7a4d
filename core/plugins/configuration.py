"""Turns flags or keywords into the settings and the plugins that an engine starts with."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from core import log
from core.errors import StartupError, suggest
from core.plugins.faults import FAILURES, PluginError
from core.plugins.foreign import Translation, translate
from core.plugins.plugin import ROOT_WHEEL
from core.plugins.registry import ESSENTIAL, Registry
from core.settings import EngineSettings, ModelSettings, PluginSettings, Settings, flag
from core.settings.api1 import MOVED_TO_PLUGINS
from core.settings.base import resolve
from core.settings.files import file_source
from core.settings.plugins import PluginSelection

logger = logging.getLogger(__name__)


def configure(**keywords: Any) -> tuple[EngineSettings, Registry]:
    """The settings and plugins for the keywords of `LLM` and `AsyncLLM`."""
    registry = select(keywords)
    fields = EngineSettings.model_fields
    # To vLLM, None means the default for any keyword.
    given = {
        name: value
        for name, value in keywords.items()
        if value is not None or name not in fields or fields[name].default is None
    }
    own = {*fields, *plugin_fields(registry)}
    translation = translate(given, registry.foreign_flags, own, flag)
    if translation.refusals:
        raise StartupError(" ".join(translation.refusals))
    settings = create(EngineSettings, translation.values, registry)
    assert isinstance(settings, EngineSettings)
    log_notes(translation, settings)
    announce(settings, registry)
    return settings, registry


def select(values: Mapping[str, Any], config_file: Path | None = None) -> Registry:
    """Discover the plugins that the settings select, and refuse a name that no plugin has."""
    selection = resolve(PluginSelection, _for_fields(PluginSelection, values), config_file)
    registry = Registry.discover(selection)
    known = sorted({plugin.name for plugin in registry.plugins})
    options = {"--plugins": selection.plugins or (), "--disable-plugin": selection.disable_plugin}
    for option, names in options.items():
        for name in names:
            if not any(plugin.is_named(name) for plugin in registry.plugins):
                raise StartupError(
                    f"{option} names {name!r}, which is not installed; there are "
                    f"{', '.join(known)}.{suggest(name, known)}"
                )
    for plugin in registry.plugins:
        if not plugin.disabled and any(map(plugin.is_named, selection.disable_plugin)):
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
    config_file: Path | None = None,
) -> Settings:
    """Build a command's settings, where the values and the file may include plugins' settings.

    Those are all resolved here, defaults too, so that a rank's own environment cannot change them.
    """
    if not issubclass(kind, ModelSettings):
        return resolve(kind, values, config_file)
    plugin_names = plugin_fields(registry)
    settings = resolve(kind, _for_fields(kind, values), config_file)
    unset = {name for name in MOVED_TO_PLUGINS if values.get(name) is None}
    for names, known in (
        (values, {*plugin_names, *kind.model_fields, *unset}),
        (settings.plugin_settings, plugin_names),
    ):
        for name in names.keys() - known:
            raise StartupError(
                f"There is no setting {name!r}.{suggest(name, known)}{registry.faults()}"
            )
    resolved: dict[str, Any] = {}
    given = settings.model_fields_set & {"plugin_settings"}
    for plugin in registry.plugins:
        for each in plugin.settings():
            try:
                own = _plugin_settings(each, values, settings, config_file)
                own.check_against(settings)
                resolved |= _as_json(own)
                given |= own.model_fields_set
            except FAILURES as error:
                if isinstance(error, StartupError):  # the value is wrong, not the plugin
                    raise
                fault = PluginError.of(f"checking {each.__name__}", error)
                raise StartupError(plugin.explain(fault)) from None
    settings = settings.model_copy(update={"plugin_settings": resolved})
    if not given:  # only defaults were filled in, which commands must not take for the user's
        settings.model_fields_set.discard("plugin_settings")
    return settings


def _plugin_settings(
    kind: type[PluginSettings],
    values: Mapping[str, Any],
    settings: ModelSettings,
    config_file: Path | None,
) -> PluginSettings:
    """A setting's own flag or file key outranks its entry in `plugin_settings`."""
    in_file = file_source(kind, config_file)() if config_file else {}
    nested = {k: v for k, v in settings.plugin_settings.items() if k not in in_file}
    return resolve(kind, _for_fields(kind, {**nested, **values}), config_file)


def _for_fields(kind: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in kind.model_fields}


def log_notes(translation: Translation, settings: ModelSettings) -> None:
    """Say what became of each flag of another engine."""
    log.configure(settings.log_level, settings.log_format)
    for note in translation.notes:
        logger.info("%s", note)


def announce(settings: ModelSettings, registry: Registry) -> None:
    """Log broken plugins and overrides, which do not stop a start and would go unnoticed."""
    log.configure(settings.log_level, settings.log_format)
    wanted = settings.plugins or () if isinstance(settings, PluginSelection) else ()
    for plugin in registry.plugins:
        if plugin.error and any(map(plugin.is_named, wanted)):
            raise StartupError(f"{plugin.explain(plugin.error)} Or drop it from --plugins.")
        for fault in plugin.errors():
            advice = f"--disable-plugin {plugin.name} leaves it out."
            _log_once(logging.WARNING, f"{plugin.explain(fault)} {advice}")
        for name, other in registry.overrides(plugin):
            _log_once(logging.INFO, f"The plugin {plugin} overrides {name} of {other}.")


def _as_json(settings: Settings) -> dict[str, Any]:
    """The values as the ranks will receive them."""
    values = settings.model_dump(mode="json", round_trip=True)
    again = type(settings)(**values)
    for name in values:
        if getattr(again, name) != getattr(settings, name):
            raise PluginError(
                f"its setting {name} changes on its way to the ranks, as JSON",
                "Give it a plain type, and validators that leave their own result as it is.",
            )
    return values


@cache
def _log_once(level: int, message: str) -> None:
    """A command and the engine that it starts both call `announce`."""
    logger.log(level, "%s", message)
