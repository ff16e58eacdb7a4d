"""The ROCm platform."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from core.errors import StartupError
from core_rocm import discovery
from core_rocm.gpus import GPUS
from core_triton.gpu import targets
from core_triton.runtime.platform import GpuPlatform


class RocmPlatform(GpuPlatform):
    """The platform for one AMD Instinct GPU."""

    name = "rocm"
    gpus = GPUS
    # A lookup in torch's own module finds the copy of HIP that torch has loaded.
    virtual_memory_api = (torch._C.__file__, "hip")
    # On older firmware, ROCm 7.2's RCCL refuses to start without this.
    environment: ClassVar[Mapping[str, str]] = {"HSA_NO_SCRATCH_RECLAIM": "1"}

    def identify(self, properties: Any) -> str:
        """By architecture name, because gfx90a reports the same capability as an H100."""
        target = properties.gcnArchName.partition(":")[0]
        if target not in targets(GPUS):
            raise StartupError(
                f"GPU {self.index} is a {target}, and Core runs on {', '.join(targets(GPUS))}. "
                "Choose others with HIP_VISIBLE_DEVICES."
            )
        return target

    def driver(self) -> str:
        return f"{discovery.driver_version()} {discovery.interface_version()}"
