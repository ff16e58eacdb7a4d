from collections.abc import Iterable
from typing import Any

from core.plugins import Kernel, PlatformEntry, hookimpl
from core_cpu import abi

CORE_API = 1


def _probe() -> str:
    from core_cpu.library import instruction_set

    return f"{instruction_set()} kernels"


def _fits(spec: Any, platform: object) -> str | None:
    if spec.dtype not in ("float32", "int32"):
        return f"it computes in float32, not {spec.dtype}"
    if hasattr(spec, "packing") and abi.element_of(spec.packing) is None:
        return f"it cannot read {spec.packing} weights"
    if hasattr(spec, "kind") and spec.kind not in abi.ACTIVATIONS:
        return f"it has no {spec.kind}"
    return None


def _pairs_fit(spec: Any, platform: object) -> str | None:
    return None if spec.rounded else "it is for --dtype bfloat16 on a processor with bf16 units"


def _attention_fits(spec: Any, platform: object) -> str | None:
    if spec.cache.dtype not in abi.ELEMENTS:
        return f"it cannot read a {spec.cache.dtype} cache"
    if hasattr(spec, "kv_heads") and spec.cache.page_size % 16:
        return f"--block-size must be a multiple of 16, not {spec.cache.page_size}"
    return _fits(spec, platform)


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry("cpu", "core_cpu.platform:CpuPlatform", probe=_probe, priority=10)


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    homes = {
        "attention": ("advance",),
        "linear": ("linear", "grouped_linear", "head_linear", "embedding"),
        "experts": ("route", "dispatch", "combine"),
        "rowwise": ("rms_norm", "layer_norm", "rope", "activation"),
        "sampling": ("lookup", "penalize", "sample", "logprobs"),
    }
    for module, ops in homes.items():
        repack = "core_cpu.panels:repack" if module == "linear" else None
        for op in ops:
            load = f"core_cpu.{module}:{op}"
            yield Kernel(op, "cpu", load, platforms=("cpu",), check=_fits, repack=repack)
    yield Kernel(
        "linear",
        "cpu-bf16",
        "core_cpu.pairs:linear",
        platforms=("cpu",),
        check=_pairs_fit,
        repack="core_cpu.pairs:repack",
        priority=1,
    )


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    backends = {
        "attention": "attention:PagedAttention",
        "mla": "latent:LatentAttention",
        "indexer": "latent:Indexer",
    }
    for op, path in backends.items():
        yield Kernel(op, "cpu", f"core_cpu.{path}", platforms=("cpu",), check=_attention_fits)
