from dataclasses import replace

from core.platforms import Capturer, HostPlatform, Precision, usable_cores
from core.settings import EngineSettings
from core_cpu.capture import CallListCapturer
from core_cpu.library import CpuSettings, instruction_set, native


class CpuPlatform(HostPlatform):
    name = "cpu"

    def __init__(self, settings: EngineSettings, index: int = 0) -> None:
        super().__init__(settings, index)
        self.target = instruction_set()
        native().start_threads(CpuSettings.create().cpu_threads or usable_cores())

    def describe(self) -> str:
        return f"{self.target} kernels on {native().thread_count()} threads"

    def precision(self, stored: str) -> Precision:
        """A 16-bit --dtype narrows the weights and the cache. Arithmetic is always fp32."""
        return replace(super().precision(stored), compute="float32")

    def capturer(self) -> Capturer:
        return CallListCapturer()
