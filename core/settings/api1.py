"""Keeps API 1's `ModelSettings` attributes whose settings now belong to a plugin.

They are still keywords and attributes of the class, but their values live in `plugin_settings`.
"""

from typing import Any

MOVED_TO_PLUGINS = ("quant_exp_bits", "deepspeed_fp_bits")


def nest_moved_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The keywords, with the moved ones put under `plugin_settings`."""
    moved = {k: v for k, v in values.items() if k in MOVED_TO_PLUGINS and v is not None}
    others = {k: v for k, v in values.items() if k not in MOVED_TO_PLUGINS}
    nested = others.get("plugin_settings", {})
    if moved and isinstance(nested, dict):
        others["plugin_settings"] = nested | moved
    return others
