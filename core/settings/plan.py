from core.settings.base import ReportSettings
from core.settings.engine import EngineSettings
from core.settings.types import Count, GpuName


class PlanSettings(EngineSettings, ReportSettings):
    """The options of `core plan`."""

    gpu: GpuName = None
    """Plan for this GPU, such as mi300x or h100. Default: this machine."""

    context: Count = 4096
    """The tokens in a request, for counting how many fit at once."""
