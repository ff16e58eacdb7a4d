from typing import Any

from core.errors import StartupError
from core_rocm import discovery
from core_rocm.gpus import GPUS
from core_triton.gpu import targets
from core_triton.runtime.platform import GpuPlatform


class RocmPlatform(GpuPlatform):
    name = "rocm"
    gpus = GPUS

    def identify(self, properties: Any) -> str:
        """Not by capability: gfx90a reports an H100's."""
        target = properties.gcnArchName.partition(":")[0]
        if target not in targets(GPUS):
            raise StartupError(
                f"GPU {self.index} is a {target}, and Core runs on {', '.join(targets(GPUS))}. "
                "Choose others with HIP_VISIBLE_DEVICES."
            )
        return target

    def driver(self) -> str:
        return f"{discovery.driver_version()} {discovery.interface_version()}"
