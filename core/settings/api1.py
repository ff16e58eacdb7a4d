"""Keeps API 1's `ModelSettings` attributes whose settings now belong to a plugin.

They are still keywords and attributes of the class, but their values live in `plugin_settings`.
"""

from typing import Any

from pydantic import Field

from core.settings.base import Settings


class _MovedSettings(Settings):
    """The moved settings as API 1 declared them, to validate them and read their variables."""

    quant_exp_bits: int | None = Field(default=None, ge=1)
    deepspeed_fp_bits: int | None = Field(default=None, ge=1)


MOVED_TO_PLUGINS = tuple(_MovedSettings.model_fields)


def moved_setting(name: str, plugin_settings: dict[str, Any]) -> Any:
    """The value of a moved setting: the one given, or else that of its variable."""
    return plugin_settings[name] if name in plugin_settings else getattr(_MovedSettings(), name)


def nest_moved_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The keywords, with the moved ones put under `plugin_settings`."""
    moved = {k: v for k, v in values.items() if k in MOVED_TO_PLUGINS and v is not None}
    others = {k: v for k, v in values.items() if k not in MOVED_TO_PLUGINS}
    nested = others.get("plugin_settings", {})
    if moved and isinstance(nested, dict):
        others["plugin_settings"] = nested | _MovedSettings(**moved).model_dump(include=set(moved))
    return others
