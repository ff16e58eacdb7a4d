"""Declares the CUDA platform, its collectives, and FlashInfer's attention."""

from collections.abc import Iterable
from typing import Any

from core.plugins import Kernel, PlatformEntry, hookimpl, package_folder
from core_cuda.discovery import count, diagnose
from core_cuda.gpus import GPUS
from core_cuda.limits import ALL_REDUCE_BYTES, ONE_SHOT_BYTES
from core_triton.diagnosis import collectives_fit, probe_result
from core_triton.gpu import targets
from core_triton.plugin import (
    COLLECTIVES,
    check_sum_and_norm,
    sizes_around,
    trial_sizes_of_attention,
)

CORE_API = 2


def _check_flashinfer(spec: Any, platform: Any) -> str | None:
    if not package_folder("flashinfer"):
        return "FlashInfer is not installed"
    if platform.absent:
        return "only a trial on the device can admit it"
    if spec.dtype == "float32" or spec.cache.dtype not in (spec.dtype, "float8_e4m3fn"):
        return f"it has no kernel for {spec.dtype} queries over a {spec.cache.dtype} cache"
    return None if spec.head_dim in (64, 128, 256) else "it takes heads 64, 128 or 256 wide"


def _check_symmetric_memory(spec: Any, platform: Any) -> str | None:
    if platform.absent:
        return "only a trial on the devices can admit it"
    if spec.dtype == "float16" or spec.width % 8:
        return "it takes bfloat16 and float32, in widths that are multiples of 8"
    asked = "all_reduce_rms_norm" in platform.settings.kernel  # then its trial decides
    return check_sum_and_norm(spec) or (None if asked else collectives_fit(spec, platform))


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
    for op, load in COLLECTIVES.items():
        yield Kernel(op, "nccl", load, platforms=("cuda",), check=collectives_fit)
    yield Kernel(
        *("all_reduce_rms_norm", "symm_mem", "core_cuda.symmetric_memory:all_reduce_rms_norm"),
        platforms=("cuda",),
        check=_check_symmetric_memory,
        trial_sizes=sizes_around(ONE_SHOT_BYTES, ALL_REDUCE_BYTES),
    )


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    yield Kernel(
        *("attention", "flashinfer", "core_cuda.flashinfer:PagedAttention"),
        platforms=("cuda",),
        priority=10,
        check=_check_flashinfer,
        supports=("soft_cap", "shared_kv", "two_way", "rope_positions"),
        trial_sizes=trial_sizes_of_attention,
    )
