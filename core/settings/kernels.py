from typing import Annotated

from pydantic import BeforeValidator

from core.settings.base import Listed, ReportSettings
from core.settings.engine import Count, EngineSettings


class KernelsSettings(EngineSettings):
    target: Annotated[str | None, BeforeValidator(lambda name: name and str(name).lower())] = None
    """Choose for a GPU that need not be here, such as gfx942 or sm_90. No trial is run."""

    compile: bool = False
    """With --target, compile every variant that serving would launch, and report on each."""


class BenchKernelsSettings(EngineSettings, ReportSettings):
    decode: Annotated[list[Count], Listed] = [1, 32, 256]
    """The numbers of requests to time a decode step of."""

    prefill: Annotated[list[Count], Listed] = [2048]
    """The lengths of prompt to time."""

    context: Count = 2048
    """The tokens that each decoding request has cached."""

    tune: bool = False
    """First search for better tiles, and keep them under --cache-dir."""
