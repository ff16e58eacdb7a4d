"""Settings. Each is one pydantic field; its flag, `CORE_*` variable and file key derive from it."""

from core.settings.base import Listed, ReportSettings, Settings, explain, flag
from core.settings.engine import (
    DEFAULT_MODEL,
    Count,
    EngineSettings,
    ExpandedPath,
    JsonObject,
    ModelSettings,
)
from core.settings.files import read_text
from core.settings.plugins import PluginSettings

__all__ = [
    "DEFAULT_MODEL",
    "Count",
    "EngineSettings",
    "ExpandedPath",
    "JsonObject",
    "Listed",
    "ModelSettings",
    "PluginSettings",
    "ReportSettings",
    "Settings",
    "explain",
    "flag",
    "read_text",
]
