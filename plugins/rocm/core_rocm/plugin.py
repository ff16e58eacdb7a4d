from collections.abc import Callable, Iterable
from typing import Any

from core.plugins import Kernel, PlatformEntry, hookimpl, package_folder
from core_rocm.discovery import count, diagnose
from core_rocm.gpus import GPUS
from core_triton.diagnosis import collectives_fit, verdict
from core_triton.gpu import targets

CORE_API = 1


def _is_block_fp8(packing: Any) -> bool:
    scheme = packing.activations
    return (
        packing.block == (128, 128) and scheme and (scheme.group, scheme.scale) == (128, "dynamic")
    )


def _is_mxfp4(packing: Any) -> bool:
    return packing.activations and packing.element == packing.activations.element == "e2m1"


def _linear(spec: Any) -> str | None:
    if not _is_block_fp8(spec.packing) or spec.inputs % 128:
        return "it takes only fp8 in whole blocks of 128"
    return None


def _experts(spec: Any) -> str | None:
    packing = spec.gate_up
    if packing != spec.down or (
        packing.scale and not (_is_block_fp8(packing) or _is_mxfp4(packing))
    ):
        return "it takes only 16-bit, block fp8 and MXFP4 experts"
    if spec.kind != "silu" or spec.width % 128 or spec.inner % 128:
        return "it takes only SiLU, and widths in multiples of 128"
    return "it is not given experts that are spread over ranks" if spec.partial else None


def _mla(spec: Any) -> str | None:
    if spec.heads % 16:
        return f"it takes heads in sixteens, and a rank has {spec.heads}"
    return "it has no sparse attention" if spec.sparse else None


def _aiter(op: str, load: str, fits: Callable[[Any], str | None], **options: Any) -> Kernel:
    def check(spec: Any, platform: Any) -> str | None:
        if not package_folder("aiter"):
            return "aiter is not installed"
        if platform.absent:
            return "only a trial on the device can admit it"
        if platform.target == "gfx90a":
            return "aiter has no kernels for gfx90a"
        return "it computes in 16 bits" if spec.dtype == "float32" else fits(spec)

    path = f"core_rocm.aiter.{load}"
    return Kernel(op, "aiter", path, platforms=("rocm",), priority=10, check=check, **options)


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry(
        "rocm",
        "core_rocm.platform:RocmPlatform",
        probe=lambda: verdict(diagnose()),
        priority=100,
        diagnose=diagnose,
        targets=targets(GPUS),
        devices=tuple(gpu.name.lower() for gpu in GPUS),
        count=count,
        visibility=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    )


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    for op in ("all_reduce", "all_gather"):
        load = f"core_triton.vendor:{op}"
        yield Kernel(op, "rccl", load, platforms=("rocm",), check=collectives_fit)
    yield _aiter("linear", "linear:linear", _linear)
    yield _aiter("experts", "experts:experts", _experts, repack="core_rocm.aiter.experts:shuffle")


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    yield _aiter("mla", "mla:LatentAttention", _mla)
