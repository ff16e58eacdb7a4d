from dataclasses import replace

from core.parallel import ALONE, Place
from core.platforms import Capturer, HostPlatform, Precision
from core.settings import EngineSettings
from core.weights import Capabilities
from core_cpu.capture import CallListCapturer
from core_cpu.library import CpuSettings, bfloat16_units, instruction_set, int8_units, native


class CpuPlatform(HostPlatform):
    """The platform that runs a model on the native kernels and their thread pool."""

    name = "cpu"

    def __init__(self, settings: EngineSettings, place: Place = ALONE) -> None:
        super().__init__(settings, place)
        self.target = instruction_set()
        self.quantization = Capabilities(int8_inputs=settings.dtype != "float32")
        self._units = bfloat16_units() if settings.dtype == "bfloat16" else ""
        native().start_threads(CpuSettings.create().cpu_threads or self.cores)

    def describe(self) -> str:
        units = "".join(f" and {each}" for each in (int8_units(), self._units) if each)
        return f"{self.target}{units} kernels on {native().thread_count()} threads"

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} {int8_units()} {self._units}"

    def precision(self, stored: str) -> Precision:
        """A 16-bit --dtype narrows the weights and the cache. Sums are always fp32."""
        operands = "bfloat16" if self._units else None
        return replace(super().precision(stored), compute="float32", operands=operands)

    def capturer(self) -> Capturer:
        return CallListCapturer()
