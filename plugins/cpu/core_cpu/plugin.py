"""Declares the CPU platform and its kernels. It imports neither torch nor the native code."""

from collections.abc import Iterable
from typing import Any

from core.plugins import Kernel, PlatformEntry, hookimpl, packing_features
from core_cpu import abi

CORE_API = 2

_OPS_BY_MODULE = {
    "attention": ("advance",),
    "linear": ("linear", "grouped_linear", "head_linear", "embedding"),
    "compressed": ("norm_rope",),
    "encoder": ("encoder_attention", "pool_tokens"),
    "streams": ("mix_streams",),
    "lora": ("lora",),
    "experts": ("route", "dispatch", "combine"),
    "rowwise": (
        *("rms_norm", "layer_norm", "gated_rms_norm", "square_sums", "qk_norm", "rope"),
        *("activation", "gated_mul", "soft_cap"),
    ),
    "slots": ("paged_slots", "state_slots"),
    "logits": (
        *("bias_logits", "mask_logits", "ban_sequences"),
        *("penalize_repeats", "limit_thinking", "exclude_top_choices"),
    ),
    "sampling": ("lookup", "penalize", "sample", "logprobs"),
}

_SUPPORTS = {
    "activation": ("kind=relu2", "swiglu"),
    **dict.fromkeys(("linear", "head_linear", "embedding"), packing_features("packing")),
    "grouped_linear": ("expert_bias", *packing_features("packing")),
    "route": ("scoring=sqrtsoftplus", "hashed"),
    "indexer": ("cache.ratio",),
    "attention": (
        *("sinks", "soft_cap", "chunked", "shared_kv", "block_size", "top_blocks"),
        *("two_way", "rope_positions", "write_only"),
    ),
}
"""The spec fields newer than API 1 that each kernel implements."""


def _probe() -> str:
    from core_cpu.library import instruction_set

    return f"{instruction_set()} kernels"


def _check(spec: Any, platform: object) -> str | None:
    if spec.dtype not in ("float32", "int32"):
        return f"it computes in float32, not {spec.dtype}"
    if hasattr(spec, "packing") and abi.element_of(spec.packing) is None:
        return f"it cannot read {spec.packing} weights"
    if getattr(spec, "scheme", None):
        return "it does not quantise its result"
    if hasattr(spec, "kind") and spec.kind not in abi.ACTIVATIONS:
        return f"it has no {spec.kind}"
    return None


def _check_bf16(spec: Any, platform: object) -> str | None:
    if spec.rounded and not spec.packing.scale:
        return None
    return "it is for unquantised weights, under --dtype bfloat16 on a processor with bf16 units"


def _check_int8(spec: Any, platform: Any) -> str | None:
    if not abi.fits_integer_panels(spec.packing):
        return "it is for integers and 4-bit floats, in groups of a multiple of 16"
    # An embedding has no input to round. It follows the head, so that a tied one can share it.
    if not getattr(spec, "rounded", platform.quantization.int8_inputs):
        return "it rounds its input, which --dtype float32 and routers do not allow"
    return _check(spec, platform)


def _check_attention(spec: Any, platform: object) -> str | None:
    if spec.cache.dtype not in abi.ELEMENTS:
        return f"it cannot read a {spec.cache.dtype} cache"
    if hasattr(spec, "kv_heads") and spec.cache.page_size % 16:
        return f"--block-size must be a multiple of 16, not {spec.cache.page_size}"
    if hasattr(spec, "kv_heads") and spec.block_size not in range(0, 257, 16):
        return f"its sparse blocks are a multiple of 16 up to 256, not {spec.block_size}"
    return _check(spec, platform)


def _check_compressed(spec: Any, platform: object) -> str | None:
    if spec.head_dim % 16:
        return f"its head size is a multiple of 16, not {spec.head_dim}"
    return _check_attention(spec, platform)


def _check_recurrent(spec: Any, platform: object) -> str | None:
    if spec.cache.dtype != "float32":
        return f"it keeps its state in float32, not {spec.cache.dtype}"
    return _check(spec, platform)


def _kernel(op: str, path: str, provider: str = "cpu", **options: Any) -> Kernel:
    options |= {"platforms": ("cpu",), "supports": _SUPPORTS.get(op, ())}
    return Kernel(op, provider, f"core_cpu.{path}", **options)


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry("cpu", "core_cpu.platform:CpuPlatform", probe=_probe, priority=10)


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    for module, ops in _OPS_BY_MODULE.items():
        repack = "core_cpu.panels:repack" if module == "linear" else None
        for op in ops:
            yield _kernel(op, f"{module}:{op}", check=_check, repack=repack)
    int8 = {"check": _check_int8, "repack": "core_cpu.panels:repack_integers", "priority": 1}
    yield _kernel("linear", "linear:int8_linear", "cpu-int8", **int8)
    yield _kernel("grouped_linear", "linear:int8_grouped_linear", "cpu-int8", **int8)
    yield _kernel("embedding", "linear:embedding", "cpu-int8", **int8)
    yield Kernel(
        "linear",
        "cpu-bf16",
        "core_cpu.bf16_linear:linear",
        platforms=("cpu",),
        check=_check_bf16,
        repack="core_cpu.bf16_linear:repack",
        priority=1,
    )


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    yield _kernel("attention", "attention:PagedAttention", check=_check_attention)
    yield _kernel("mla", "latent:LatentAttention", check=_check_attention)
    yield _kernel("indexer", "latent:Indexer", check=_check_attention)
    yield _kernel("block_indexer", "latent:BlockIndexer", check=_check_attention)
    yield _kernel("compress", "compressed:Compressor", check=_check_recurrent)
    yield _kernel("compressed_attention", "compressed:CompressedAttention", check=_check_compressed)
    yield _kernel("causal_conv", "recurrent:CausalConv", check=_check_recurrent)
    yield _kernel("gated_delta_rule", "recurrent:GatedDeltaRule", check=_check_recurrent)
    yield _kernel("ssm_scan", "recurrent:SelectiveScan", check=_check_recurrent)
