"""Declares the CUDA platform and NCCL's collectives."""

from collections.abc import Iterable

from core.plugins import Kernel, PlatformEntry, hookimpl
from core_cuda.discovery import count, diagnose
from core_cuda.gpus import GPUS
from core_triton.diagnosis import collectives_fit, probe_result
from core_triton.gpu import targets

CORE_API = 1


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry(
        "cuda",
        "core_cuda.platform:CudaPlatform",
        probe=lambda: probe_result(diagnose()),
        priority=100,
        diagnose=diagnose,
        targets=targets(GPUS),
        devices=tuple(gpu.name.lower() for gpu in GPUS),
        count=count,
        visibility=("CUDA_VISIBLE_DEVICES",),
    )


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    for op in ("all_reduce", "all_gather"):
        load = f"core_triton.vendor:{op}"
        yield Kernel(op, "nccl", load, platforms=("cuda",), check=collectives_fit)
