"""Settings. Each is one pydantic field; its flag, `CORE_*` variable and file key derive from it."""

from core.settings.base import ReportSettings, Settings, explain, flag
from core.settings.engine import EngineSettings
from core.settings.model import DEFAULT_MODEL, ModelSettings
from core.settings.plugins import PluginSettings
from core.settings.text import read_text
from core.settings.types import Count, ExpandedPath, JsonObject, Listed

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
