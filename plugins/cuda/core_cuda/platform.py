"""The CUDA platform."""

from typing import Any

from core.errors import StartupError
from core_cuda import discovery
from core_cuda.gpus import GPUS, target_for
from core_triton.runtime.platform import GpuPlatform


class CudaPlatform(GpuPlatform):
    """The platform for one NVIDIA GPU."""

    name = "cuda"
    gpus = GPUS
    virtual_memory_api = ("libcuda.so.1", "cu")

    def identify(self, properties: Any) -> str:
        if not (target := target_for(properties.major, properties.minor)):
            raise StartupError(
                f"GPU {self.index} is a {properties.name}, older than sm_80. Choose others with "
                "CUDA_VISIBLE_DEVICES, and set CUDA_DEVICE_ORDER=PCI_BUS_ID to count as nvidia-smi."
            )
        return target

    def driver(self) -> str:
        return discovery.query_nvml()[0]
