from typing import Annotated

from pydantic import BeforeValidator

from core.settings.base import ReportSettings
from core.settings.engine import Count, EngineSettings


class PlanSettings(EngineSettings, ReportSettings):
    gpu: Annotated[str | None, BeforeValidator(lambda name: name and str(name).lower())] = None
    """Plan for this GPU, such as mi300x or h100. Unset, for this machine."""

    context: Count = 4096
    """The tokens in a request, for counting how many fit at once."""
