from typing import Annotated

from core.settings.base import ReportSettings
from core.settings.engine import EngineSettings
from core.settings.types import Count, GpuName, Listed


class KernelsSettings(EngineSettings):
    """The options of `core kernels`."""

    target: GpuName = None
    """Choose for a GPU that need not be here, such as gfx942 or sm_90. No trial is run."""

    compile: bool = False
    """With --target, compile every variant that serving would launch, and report on each."""


class BenchKernelsSettings(EngineSettings, ReportSettings):
    """The options of `core bench kernels`."""

    decode: Annotated[list[Count], Listed] = [1, 32, 256]
    """The batch sizes at which to time a decode step."""

    prefill: Annotated[list[Count], Listed] = [2048]
    """The lengths of prompt to time."""

    context: Count = 2048
    """The tokens that each decoding request has cached."""

    tune: bool = False
    """First search for better tiles, and keep them under --cache-dir."""
