from dataclasses import replace

from core.parallel import ALONE, Place
from core.platforms import Capturer, HostPlatform, Precision
from core.settings import EngineSettings
from core_cpu.capture import CallListCapturer
from core_cpu.library import CpuSettings, instruction_set, native


class CpuPlatform(HostPlatform):
    name = "cpu"

    def __init__(self, settings: EngineSettings, place: Place = ALONE) -> None:
        super().__init__(settings, place)
        self.target = instruction_set()
        native().start_threads(CpuSettings.create().cpu_threads or self.cores)

    def describe(self) -> str:
        return f"{self.target} kernels on {native().thread_count()} threads"

    def precision(self, stored: str) -> Precision:
        """A 16-bit --dtype narrows the weights and the cache. Arithmetic is always fp32."""
        return replace(super().precision(stored), compute="float32")

    def capturer(self) -> Capturer:
        return CallListCapturer()
