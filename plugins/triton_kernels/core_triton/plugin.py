"""Declares the kernels that the ROCm and CUDA platforms share, and the specs that each takes."""

from collections.abc import Callable, Iterable
from typing import Any

from core.plugins import Kernel, hookimpl, packing_features

CORE_API = 2

PLATFORMS = ("rocm", "cuda")
COLLECTIVES = {
    **{op: f"core_triton.vendor:{op}" for op in ("all_reduce", "all_gather", "reduce_scatter")},
    "all_to_all": "core.ops:all_to_all",  # whose reference is already one call of the library
}
"""The collectives on NCCL or RCCL, which each platform declares under its library's name."""

_STEP_OPS = {
    "inputs": ("advance", "paged_slots", "state_slots"),
    "rope_offsets": ("offset_positions",),
    "history": ("penalize", "lookup"),
    "sampling": ("sample", "logprobs"),
    "logits": (
        *("bias_logits", "mask_logits", "ban_sequences"),
        *("penalize_repeats", "limit_thinking", "exclude_top_choices"),
    ),
}
"""The ops that a step runs outside the model, by their module."""


def _is_power_of_two(n: int) -> bool:
    return not n & (n - 1)


def _check_packing(packing: Any, dtype: str) -> str | None:
    if not packing.scale:
        return None if packing.element == dtype else f"it cannot mix {packing} weights with {dtype}"
    if not (scheme := packing.activations):
        return None
    groups = (packing.block[1], scheme.group)
    plain = not (packing.offset or packing.outer or packing.permuted)
    int8 = (packing.element, scheme.element, *groups) == ("int8", "int8", 0, 0)
    if not plain or ((packing.integer or scheme.packing.integer) and not int8):
        return f"the matrix units cannot multiply {packing}"
    if any(group % 32 or not _is_power_of_two(group) for group in groups):
        return f"it takes groups that are a power of two from 32 up, not those of {packing}"
    if packing.element == "e2m1":
        scaled = (packing.scale, scheme.scale, *groups) == ("e8m0", "e8m0", 32, 32)
        return None if scaled else f"the matrix units cannot multiply {packing}"
    return None


def _check_quantized_linear(spec: Any, platform: object) -> str | None:
    if not spec.packing.scale:
        return "unquantised weights go to the vendor's library"
    return _check_packing(spec.packing, spec.dtype)


def _check_quantized_embedding(spec: Any, platform: object) -> str | None:
    if not spec.packing.scale:
        return "unquantised weights go to the vendor's library"
    return "it cannot undo an order of columns" if spec.packing.permuted else None


def _check_unquantized(spec: Any, platform: object) -> str | None:
    return (
        "its weights are quantised"
        if spec.packing.scale
        else _check_packing(spec.packing, spec.dtype)
    )


def _check_scaled_mm(spec: Any, platform: Any) -> str | None:
    packing, scheme = spec.packing, spec.packing.activations
    if not (scheme and packing.bits == 8 and packing.scale == scheme.packing.scale == "float32"):
        return "it takes only fp8 weights and inputs, with fp32 scales"
    if spec.dtype not in (("bfloat16",) if platform.gpu.amd else ("bfloat16", "float16")):
        return f"it cannot return {spec.dtype} here"
    if (packing.block, scheme.group) == ((1, 0), 0):
        whole = not (spec.outputs % 16 or spec.inputs % 16)
        return _needs_device(spec, platform) if whole else "it takes widths in multiples of 16"
    if (packing.block, scheme.group, platform.target) != ((128, 128), 128, "sm_90"):
        return "it takes a scale for each row, or on sm_90 for each block of 128 by 128"
    if spec.outputs % 128 or spec.inputs % 512:  # or the scales would need a layout of their own
        return "with blocks, it takes outputs in multiples of 128 and inputs in multiples of 512"
    return _needs_device(spec, platform)


def _needs_device(spec: Any, platform: Any) -> str | None:
    """The check of a torch function that exists only on a real GPU."""
    return None if platform.device.type == "cuda" else "only a trial on the device can admit it"


def powers_of_two(spec: Any, platform: Any) -> tuple[int, ...]:
    """The trial sizes of a library that picks its code by the tokens, rounded up to one."""
    return tuple(1 << power for power in range((max_step_tokens(platform) - 1).bit_length() + 1))


def _check_experts(spec: Any, platform: object) -> str | None:
    return _check_packing(spec.gate_up, spec.dtype) or _check_packing(spec.down, spec.dtype)


def _check_group_size(spec: Any, platform: object) -> str | None:
    group = spec.scheme.group if spec.scheme else 0
    return None if _is_power_of_two(group) else f"its groups are a power of two, not {group}"


def max_step_tokens(platform: Any) -> int:
    return platform.settings.max_num_batched_tokens or platform.max_num_batched_tokens


def _trial_sizes_of_linear(spec: Any, platform: Any) -> tuple[int, ...]:
    """A size for each tile, and one large enough that the inputs are not split."""
    unsplit = 256 * (platform.gpu.units // 2 // -(-spec.outputs // 128) + 1)
    return (16, 17, 65, 257, min(unsplit, max_step_tokens(platform)))


def _trial_sizes_of_experts(spec: Any, platform: Any) -> tuple[int, ...]:
    """The op's own trial reaches each tile. The sort differs for few choices, and past 1,024."""
    return (2, min(1024 // spec.top_k + 1, max_step_tokens(platform)))


def trial_sizes_of_attention(spec: Any, platform: Any) -> tuple[int, ...]:
    """The smallest batch whose keys are not split, and one that `find_request` takes in parts."""
    unsplit = -(-2 * platform.gpu.units // getattr(spec, "kv_heads", 1))
    return (unsplit, 257) if (platform.settings.max_num_seqs or 0) > 256 else (unsplit,)


def check_sum_and_norm(spec: Any) -> str | None:
    """What every kernel of `all_reduce_rms_norm` needs that reads its peers' memory."""
    if spec.ranks not in (2, 4, 8):
        return f"it sums over 2, 4 or 8 ranks, not {spec.ranks}"
    return _check_group_size(spec, None) if spec.scheme else None


def sizes_around(*limits: int) -> Callable[[Any, Any], list[int]]:
    """Trial sizes on both sides of each limit on the bytes of a step's rows."""

    def sizes(spec: Any, platform: Any) -> list[int]:
        row_bytes = spec.width * (4 if spec.dtype == "float32" else 2)
        around = (limit // row_bytes + more for limit in limits for more in (0, 1))
        return [min(tokens, max_step_tokens(platform)) for tokens in around]

    return sizes


def _no_trial_sizes(spec: Any, platform: object) -> tuple[int, ...]:
    """The op's own trial reaches every path."""
    return ()


def _packings(*fields: str) -> tuple[str, ...]:
    """What a matmul supports of the packings in those fields of its spec."""
    return (*packing_features(*fields), *(f"{field}.activations.integer" for field in fields))


def _triton(op: str, load: str, **options: Any) -> Kernel:
    """`load` is a module whose function has the op's name, or else `module:Class`."""
    path = f"core_triton.kernels.{load}" + ("" if ":" in load else f":{op}")
    options.setdefault("trial_sizes", _no_trial_sizes)
    return Kernel(op, "triton", path, platforms=PLATFORMS, **options)


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    repack, relu2, fp32_weight = "core_triton.planes:repack", ("kind=relu2",), ("fp32_weight",)
    int8 = ("scheme.integer",)
    yield _triton(
        "linear",
        "linear",
        check=_check_quantized_linear,
        repack=repack,
        supports=_packings("packing"),
        trial_sizes=_trial_sizes_of_linear,
    )
    yield _triton(
        "embedding",
        "embedding",
        check=_check_quantized_embedding,
        repack=repack,
        supports=_packings("packing"),
    )
    yield _triton(
        "experts",
        "experts",
        check=_check_experts,
        repack=repack,
        supports=("gated", "bias", "swiglu", "lora", *relu2, *_packings("gate_up", "down")),
        trial_sizes=_trial_sizes_of_experts,
    )
    yield _triton(
        "route", "routing", supports=("scoring=sqrtsoftplus", "shared", "shared_gate", "hashed")
    )
    yield _triton("local_experts", "routing")
    yield _triton("lora", "lora")
    yield _triton("linear_fp32", "linear", trial_sizes=_trial_sizes_of_linear)
    yield _triton("rms_norm_pair", "norms", check=_check_group_size)
    yield _triton("rms_norm", "norms", supports=fp32_weight)
    yield _triton("layer_norm", "norms", supports=fp32_weight)
    yield _triton(
        "rms_norm_quantize", "norms", check=_check_group_size, supports=(*fp32_weight, *int8)
    )
    yield _triton("gated_rms_norm", "norms")
    yield _triton("square_sums", "qk_norm")
    yield _triton("qk_norm", "qk_norm")
    yield _triton("activation", "activations", supports=("swiglu", *relu2))
    yield _triton(
        "activation_quantize",
        "activations",
        check=_check_group_size,
        supports=("swiglu", *relu2, *int8),
    )
    yield _triton("quantize", "activations", check=_check_group_size, supports=int8)
    yield _triton("gated_mul", "gates")
    yield _triton("soft_cap", "gates")
    yield _triton("encoder_attention", "encoder", trial_sizes=(257,))  # for `find_request`
    yield _triton("pool_tokens", "encoder")
    yield _triton("rope", "rotary")
    yield _triton("norm_rope", "norm_rope")
    yield _triton("mix_streams", "streams", check=_check_group_size)
    for module, ops in _STEP_OPS.items():
        yield from (_triton(op, module) for op in ops)
    for op in ("linear", "head_linear", "embedding"):
        load = f"core_triton.vendor:{op}"
        yield Kernel(op, "torch", load, platforms=PLATFORMS, check=_check_unquantized)
    yield Kernel(
        *("linear_fp32", "torch", "core_triton.vendor:linear_fp32"),
        platforms=PLATFORMS,
        check=_needs_device,
    )
    yield Kernel(
        *("linear", "scaled_mm", "core_triton.vendor:scaled_linear"),
        platforms=PLATFORMS,
        check=_check_scaled_mm,
        trial_sizes=powers_of_two,
    )


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    yield _triton(
        "attention",
        "attention:PagedAttention",
        supports=(
            *("sinks", "soft_cap", "chunked", "shared_kv", "block_size", "top_blocks"),
            *("two_way", "rope_positions", "write_only"),
        ),
        trial_sizes=trial_sizes_of_attention,
    )
    yield _triton("mla", "latent:LatentAttention", trial_sizes=trial_sizes_of_attention)
    yield _triton("indexer", "indexer:Indexer", supports=("cache.ratio",))
    yield _triton("block_indexer", "block_indexer:BlockIndexer")
    yield _triton("compress", "pooling:Compressor")
    yield _triton(
        "compressed_attention",
        "compressed:CompressedAttention",
        trial_sizes=trial_sizes_of_attention,
    )
    yield _triton("causal_conv", "convolution:CausalConv")
    yield _triton("gated_delta_rule", "recurrent:GatedDeltaRule")
    yield _triton("ssm_scan", "recurrent:SelectiveScan")
