"""Settings. Each is one pydantic field; its flag, `CORE_*` variable and file key derive from it."""

from core.settings.base import Listed, ReportSettings, Settings, explain
from core.settings.engine import DEFAULT_MODEL, Count, EngineSettings, ExpandedPath, ModelSettings
from core.settings.plugins import PluginSettings

__all__ = [
    "DEFAULT_MODEL",
    "Count",
    "EngineSettings",
    "ExpandedPath",
    "Listed",
    "ModelSettings",
    "PluginSettings",
    "ReportSettings",
    "Settings",
    "explain",
]
