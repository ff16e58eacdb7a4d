"""Each tool's way of writing `quantization_config`."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from core.errors import StartupError, summarize
from core.weights import Activations, Minifloat, Packing
from core_quant_fp import modelopt
from core_quant_fp.recipes import FP8, MXFP4
from core_quant_fp.schemes import (
    INTEGERS,
    MXFP8,
    MXFP8_INPUTS,
    NVFP4,
    STATIC_INPUTS,
    Config,
    Rules,
    Scheme,
    excluded,
    unsupported,
)

FORMAT_VERSION = 1
_MX_INPUTS = Activations("e2m1", 32, "e8m0")


def _block(size: Any) -> tuple[int, int]:
    rows, columns = map(int, size)
    if min(rows, columns) < 1:
        unsupported("the size of a block", size)
    return rows, columns


def _fp8(config: Config) -> Rules:
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        unsupported("fmt", config["fmt"])
    packing = FP8
    if config.get("weight_block_size"):
        block = _block(config["weight_block_size"])
        rounded = config.get("scale_fmt") == "ue8m0"
        inputs = Activations("e4m3fn", block[1], "power_of_two" if rounded else "dynamic")
        packing = replace(FP8, block=block, activations=inputs)
    if config.get("activation_scheme") == "static":
        packing = replace(packing, activations=STATIC_INPUTS)
    exclusions = excluded(config, "ignored_layers", "modules_to_not_convert")
    experts = config.get("expert_dtype") or "fp8"  # DeepSeek V4's routed experts may be MXFP4
    if experts not in ("fp8", "fp4"):
        unsupported("expert_dtype", experts)
    routed = [(["*.experts.*"], Scheme(MXFP4))] if experts == "fp4" else []
    return Rules([exclusions, *routed], Scheme(packing))


def _mxfp8(config: Config) -> Rules:
    packing = replace(MXFP8, activations=MXFP8_INPUTS)
    return Rules([excluded(config, "ignored_layers", "modules_to_not_convert")], Scheme(packing))


def _mxfp4(config: Config) -> Rules:
    """gpt-oss's format. It is weight-only: the model was trained with 16-bit activations."""
    return Rules([excluded(config, "modules_to_not_convert")], Scheme(MXFP4))


def _fbgemm(config: Config) -> Rules:
    return Rules([excluded(config, "modules_to_not_convert")], Scheme(FP8, "channel"))


def _compressed_tensors(config: Config) -> Rules:
    def scheme(group: Config) -> Scheme | None:
        weights, inputs = group.get("weights"), group.get("input_activations")
        if not weights:
            return None
        if weights.get("type", "int") == "int":
            return INTEGERS
        strategy, size = weights.get("strategy"), weights.get("group_size")
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        symmetric = weights.get("symmetric", True)
        if symmetric and (kind, strategy, size) == ("float4", "group", 32):
            four_bit = inputs and inputs.get("num_bits") == 4
            return Scheme(replace(MXFP4, activations=_MX_INPUTS if four_bit else None))
        if symmetric and (kind, strategy, size) == ("float4", "tensor_group", 16):
            return Scheme(NVFP4)
        fp8_inputs = inputs and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        if symmetric and (kind, strategy, size) == ("float8", "group", 32):
            return Scheme(replace(MXFP8, activations=MXFP8_INPUTS if fp8_inputs else None))
        if kind != "float8" or not symmetric or strategy not in ("tensor", "channel", "block"):
            unsupported(", ".join(group.get("targets", ())), f"{kind} weights by {strategy}")
        activations = None
        if inputs and fp8_inputs:
            dynamic = Activations("e4m3fn", inputs.get("group_size") or 0)
            activations = dynamic if inputs.get("dynamic") else STATIC_INPUTS
        if strategy == "block":
            block = _block(weights["block_structure"])
            return Scheme(replace(FP8, block=block, activations=activations))
        return Scheme(replace(FP8, activations=activations), strategy)

    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        unsupported("sparsity_config", config["sparsity_config"]["format"])
    if config.get("transform_config"):
        unsupported("transform_config", "weight transforms")
    groups = [
        (group["targets"], scheme(group)) for group in (config.get("config_groups") or {}).values()
    ]
    general = next((scheme for targets, scheme in groups if "Linear" in targets), None)
    return Rules([excluded(config, "ignore"), *groups], general)


def _quark(config: Config) -> Rules:
    def scheme(where: str, layer: Config) -> Scheme | None:
        weight, inputs = layer.get("weight"), layer.get("input_tensors")
        if not weight:
            return None
        if not isinstance(weight, Mapping):
            unsupported(where, "weights quantised in two stages")
        dtype, by = weight.get("dtype"), weight.get("qscheme")
        input_dtype = inputs.get("dtype") if isinstance(inputs, Mapping) else None
        if (dtype, by, weight.get("group_size")) == ("fp4", "per_group", 32):
            return Scheme(replace(MXFP4, activations=_MX_INPUTS if input_dtype == "fp4" else None))
        if dtype != "fp8_e4m3" or by not in ("per_tensor", "per_channel"):
            unsupported(where, f"{dtype} weights {by}")
        activations = None
        if inputs and input_dtype == "fp8_e4m3":
            activations = FP8.activations if inputs.get("is_dynamic") else STATIC_INPUTS
        return Scheme(replace(FP8, activations=activations), by.removeprefix("per_"))

    layers = (config.get("layer_quant_config") or {}).items()
    return Rules(
        [excluded(config, "exclude"), *(([glob], scheme(glob, layer)) for glob, layer in layers)],
        scheme("every layer", config.get("global_quant_config") or {}),
    )


def _core_fp(config: Config) -> Rules:
    if config["format_version"] != FORMAT_VERSION:
        raise StartupError(
            f"This checkpoint is in version {config['format_version']} of the core_fp format, and "
            f"this core-llm-quant-fp reads version {FORMAT_VERSION}. Upgrade it."
        )
    element, scale, group = config["element"], config["scale_dtype"], int(config["group_size"])
    if not Minifloat.named(element) or scale not in ("float16", "float32") or group < 0:
        unsupported("its weights", f"{element} with a {scale} scale per {group}")
    return Rules([excluded(config, "ignore")], Scheme(Packing(element, scale, (1, group))))


_DIALECTS: dict[str, Callable[[Config], Rules]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "modelopt": modelopt.rules,
    "fbgemm_fp8": _fbgemm,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "core_fp": _core_fp,
}


def parse(config: Config) -> Rules:
    try:
        return _DIALECTS[config["quant_method"]](config)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StartupError(
            f"The quantization_config is not as {config['quant_method']} writes it "
            f"({summarize(error)}). Use the checkpoint's own config.json."
        ) from None
