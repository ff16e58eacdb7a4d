"""Declares the ROCm platform, RCCL's collectives, and aiter's kernels with what each takes."""

from collections.abc import Callable, Iterable
from typing import Any

from core.plugins import Kernel, PlatformEntry, hookimpl, package_folder
from core_rocm.aiter import mla_mode
from core_rocm.discovery import count, diagnose
from core_rocm.gpus import GPUS
from core_rocm.limits import ALL_REDUCE_BYTES, ONE_STAGE_BYTES
from core_triton.diagnosis import collectives_fit, probe_result
from core_triton.gpu import targets
from core_triton.plugin import (
    COLLECTIVES,
    check_sum_and_norm,
    powers_of_two,
    sizes_around,
    trial_sizes_of_attention,
)

CORE_API = 2


def _is_block_fp8(packing: Any) -> bool:
    scheme = packing.activations
    return (
        packing.block == (128, 128) and scheme and (scheme.group, scheme.scale) == (128, "dynamic")
    )


def _is_mxfp4(packing: Any) -> bool:
    return packing.activations and packing.element == packing.activations.element == "e2m1"


def _check_linear(spec: Any, target: str) -> str | None:
    if not _is_block_fp8(spec.packing) or spec.inputs % 128:
        return "it takes only fp8 in whole blocks of 128"
    return None


def _check_preshuffled(spec: Any, target: str) -> str | None:
    return (
        "it takes outputs in multiples of 16" if spec.outputs % 16 else _check_linear(spec, target)
    )


def _check_experts(spec: Any, target: str) -> str | None:
    packing = spec.gate_up
    if packing != spec.down or (
        packing.scale and not (_is_block_fp8(packing) or _is_mxfp4(packing))
    ):
        return "it takes only 16-bit, block fp8 and MXFP4 experts"
    if _is_mxfp4(packing) and target != "gfx950":
        return "it has MXFP4 experts only for gfx950"
    if spec.kind != "silu" or spec.width % 128 or spec.inner % 128:
        return "it takes only SiLU, and widths in multiples of 128"
    return None


def _check_whole_experts(spec: Any, target: str) -> str | None:
    return (
        "aiter_ep takes experts that are spread over ranks"
        if spec.partial
        else _check_experts(spec, target)
    )


def _check_partial_experts(spec: Any, target: str) -> str | None:
    if not spec.partial:
        return "it is for expert parallelism"
    if _is_mxfp4(spec.gate_up):
        return "aiter's MXFP4 experts take no mask of other ranks' experts"
    return _check_experts(spec, target)


def _check_mla(spec: Any, target: str) -> str | None:
    if spec.dtype != "bfloat16" or not spec.cache.dtype.startswith(("bfloat16", "float8")):
        return f"it has no kernel for {spec.dtype} queries over a {spec.cache.dtype} cache"
    if not mla_mode(spec, target, 1):
        return f"it has no kernel for {spec.heads} heads over a {spec.cache.dtype} cache"
    if (spec.latent_dim, spec.rope_dim) != (512, 64):
        return "it takes only a latent of 512 with a rope key of 64"
    return "it has no sparse attention" if spec.sparse else None


def _check_head_widths(*widths: int) -> str | None:
    fits = all(0 < width <= 256 and not width % 8 for width in widths)
    return None if fits else "it takes heads up to 256 wide, in multiples of 8"


def _check_flash(spec: Any, target: str) -> str | None:
    return "it is given no windows" if spec.cache.window else _check_head_widths(spec.head_dim)


def _check_flash_mla(spec: Any, target: str) -> str | None:
    if spec.sparse:
        return "it has no sparse attention"
    return _check_head_widths(spec.key_dim + spec.rope_dim, spec.value_dim)


def _trial_sizes_of_mla(spec: Any, platform: Any) -> tuple[int, ...]:
    """Batches that aiter splits in two and not at all, and one that Triton does not split."""
    units = platform.gpu.units
    return (units // 2, units // 2 + 1, 2 * units)


def _check_all_reduce_norm(spec: Any, target: str) -> str | None:
    if spec.width % 8 or not 512 <= spec.width <= 16384:
        return f"it takes widths from 512 to 16,384 in multiples of 8, not {spec.width}"
    return "its weight has 16 bits" if spec.fp32_weight else check_sum_and_norm(spec)


def _aiter(
    op: str,
    load: str,
    fits: Callable[[Any, str], str | None],
    provider: str = "aiter",
    **options: Any,
) -> Kernel:
    def check(spec: Any, platform: Any) -> str | None:
        if not package_folder("aiter"):
            return "aiter is not installed"
        if platform.absent:
            return "only a trial on the device can admit it"
        if platform.target == "gfx90a":
            return "aiter has no kernels for gfx90a"
        return "it computes in 16 bits" if spec.dtype == "float32" else fits(spec, platform.target)

    path = f"core_rocm.aiter.{load}"
    return Kernel(op, provider, path, platforms=("rocm",), priority=10, check=check, **options)


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry(
        "rocm",
        "core_rocm.platform:RocmPlatform",
        probe=lambda: probe_result(diagnose()),
        priority=100,
        diagnose=diagnose,
        targets=targets(GPUS),
        devices=tuple(gpu.name.lower() for gpu in GPUS),
        count=count,
        visibility=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    )


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    for op, load in COLLECTIVES.items():
        yield Kernel(op, "rccl", load, platforms=("rocm",), check=collectives_fit)
    yield _aiter(
        *("all_reduce_rms_norm", "all_reduce:all_reduce_rms_norm", _check_all_reduce_norm),
        # aiter's own quantising kernels change at 512 KiB.
        trial_sizes=sizes_around(ONE_STAGE_BYTES, 512 << 10, ALL_REDUCE_BYTES),
    )
    yield _aiter("linear", "linear:linear", _check_linear, trial_sizes=powers_of_two)
    yield _aiter(
        *("linear", "preshuffled:linear", _check_preshuffled, "aiter_preshuffled"),
        repack="core_rocm.aiter.preshuffled:shuffle",
        trial_sizes=powers_of_two,
    )
    experts: dict[str, Any] = {
        "repack": "core_rocm.aiter.experts:shuffle",
        "trial_sizes": powers_of_two,
    }
    yield _aiter("experts", "experts:experts", _check_whole_experts, **experts)
    yield _aiter(
        "experts", "experts:partial_experts", _check_partial_experts, "aiter_ep", **experts
    )


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    yield _aiter("mla", "mla:LatentAttention", _check_mla, trial_sizes=_trial_sizes_of_mla)
    flash: dict[str, Any] = {"provider": "aiter_flash", "trial_sizes": trial_sizes_of_attention}
    yield _aiter("mla", "flash:LatentAttention", _check_flash_mla, **flash)
    yield _aiter(
        "attention",
        "flash:PagedAttention",
        _check_flash,
        supports=("shared_kv", "two_way", "rope_positions"),
        **flash,
    )
