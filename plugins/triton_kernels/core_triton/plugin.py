from collections.abc import Iterable
from typing import Any

from core.plugins import Kernel, hookimpl

CORE_API = 1

PLATFORMS = ("rocm", "cuda")


def _is_power_of_two(n: int) -> bool:
    return not n & (n - 1)


def _reads(packing: Any, dtype: str) -> str | None:
    if not packing.scale:
        return None if packing.element == dtype else f"it cannot mix {packing} weights with {dtype}"
    groups = (packing.block[1], packing.activations.group if packing.activations else 0)
    if any(group % 32 or not _is_power_of_two(group) for group in groups):
        return f"it takes groups that are a power of two from 32 up, not those of {packing}"
    if packing.activations and packing.element == "e2m1":
        scaled = (packing.scale, packing.activations.scale, *groups) == ("e8m0", "e8m0", 32, 32)
        return None if scaled else f"the matrix units cannot multiply {packing}"
    return None


def _quantized_linear(spec: Any, platform: object) -> str | None:
    if not spec.packing.scale:
        return "unquantised weights go to the vendor's library"
    return _reads(spec.packing, spec.dtype)


def _plain_weights(spec: Any, platform: object) -> str | None:
    return "its weights are quantised" if spec.packing.scale else _reads(spec.packing, spec.dtype)


def _experts(spec: Any, platform: object) -> str | None:
    return _reads(spec.gate_up, spec.dtype) or _reads(spec.down, spec.dtype)


def _rounds(spec: Any, platform: object) -> str | None:
    group = spec.scheme.group
    return None if _is_power_of_two(group) else f"its groups are a power of two, not {group}"


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    def triton(op: str, module: str, **options: Any) -> Kernel:
        load = f"core_triton.kernels.{module}:{op}"
        return Kernel(op, "triton", load, platforms=PLATFORMS, **options)

    repack = "core_triton.planes:repack"
    yield triton("linear", "linear", check=_quantized_linear, repack=repack)
    yield triton("experts", "experts", check=_experts, repack=repack)
    yield triton("route", "routing")
    yield triton("rms_norm", "norms")
    yield triton("layer_norm", "norms")
    yield triton("rms_norm_quantize", "norms", check=_rounds)
    yield triton("activation", "activations")
    yield triton("activation_quantize", "activations", check=_rounds)
    yield triton("quantize", "activations", check=_rounds)
    yield triton("rope", "rotary")
    yield triton("advance", "inputs")
    yield triton("sample", "sampling")
    for op in ("linear", "head_linear", "embedding"):
        load = f"core_triton.vendor:{op}"
        yield Kernel(op, "torch", load, platforms=PLATFORMS, check=_plain_weights)


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    backends = {
        "attention": "attention:PagedAttention",
        "mla": "attention:LatentAttention",
        "indexer": "indexer:Indexer",
    }
    for op, path in backends.items():
        yield Kernel(op, "triton", f"core_triton.kernels.{path}", platforms=PLATFORMS)
