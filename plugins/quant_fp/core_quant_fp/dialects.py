"""Each tool's way of writing `quantization_config`."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from msgspec.structs import replace

from core.errors import StartupError, summarize
from core.weights import Activations, Minifloat, Packing
from core_quant_fp.recipes import FP8, MXFP4
from core_quant_fp.schemes import Rules, Scheme

Config = Mapping[str, Any]
FORMAT_VERSION = 1
_MX_INPUTS = Activations("e2m1", 32, "e8m0")
_STATIC_INPUTS = Activations("e4m3fn", scale="static")


def _unsupported(where: str, found: object) -> NoReturn:
    raise StartupError(
        f"The checkpoint's quantization_config has {found} for {where}, which Core cannot read. "
        "Use an fp8 or MXFP4 checkpoint, or the full-precision one with -q."
    )


def _excluded(config: Config, *keys: str) -> tuple[list[str], None]:
    return [str(name) for key in keys for name in config.get(key) or ()], None


def _block(size: Any) -> tuple[int, int]:
    rows, columns = map(int, size)
    if min(rows, columns) < 1:
        _unsupported("the size of a block", size)
    return rows, columns


def _fp8(config: Config) -> Rules:
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        _unsupported("fmt", config["fmt"])
    packing = FP8
    if config.get("weight_block_size"):
        block = _block(config["weight_block_size"])
        rounded = config.get("scale_fmt") == "ue8m0"
        inputs = Activations("e4m3fn", block[1], "power_of_two" if rounded else "dynamic")
        packing = replace(FP8, block=block, activations=inputs)
    if config.get("activation_scheme") == "static":
        packing = replace(packing, activations=_STATIC_INPUTS)
    return Rules([_excluded(config, "ignored_layers", "modules_to_not_convert")], Scheme(packing))


def _mxfp4(config: Config) -> Rules:
    """gpt-oss's format. It is weight-only: the model was trained with 16-bit activations."""
    return Rules([_excluded(config, "modules_to_not_convert")], Scheme(MXFP4))


def _fbgemm(config: Config) -> Rules:
    return Rules([_excluded(config, "modules_to_not_convert")], Scheme(FP8, "channel"))


def _compressed_tensors(config: Config) -> Rules:
    def scheme(group: Config) -> Scheme | None:
        weights, inputs = group.get("weights"), group.get("input_activations")
        if not weights:
            return None
        strategy, size = weights.get("strategy"), weights.get("group_size")
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        if weights.get("symmetric", True) and (kind, strategy, size) == ("float4", "group", 32):
            four_bit = inputs and inputs.get("num_bits") == 4
            return Scheme(replace(MXFP4, activations=_MX_INPUTS if four_bit else None))
        plain = weights.get("symmetric", True) and strategy in ("tensor", "channel", "block")
        if kind != "float8" or not plain:
            _unsupported(", ".join(group.get("targets", ())), f"{kind} weights by {strategy}")
        activations = None
        if inputs and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8):
            dynamic = Activations("e4m3fn", inputs.get("group_size") or 0)
            activations = dynamic if inputs.get("dynamic") else _STATIC_INPUTS
        if strategy == "block":
            block = _block(weights["block_structure"])
            return Scheme(replace(FP8, block=block, activations=activations))
        return Scheme(replace(FP8, activations=activations), strategy)

    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _unsupported("sparsity_config", config["sparsity_config"]["format"])
    if config.get("transform_config"):
        _unsupported("transform_config", "weight transforms")
    groups = [
        (group["targets"], scheme(group)) for group in (config.get("config_groups") or {}).values()
    ]
    general = next((scheme for targets, scheme in groups if "Linear" in targets), None)
    return Rules([_excluded(config, "ignore"), *groups], general)


def _quark(config: Config) -> Rules:
    def scheme(where: str, layer: Config) -> Scheme | None:
        weight, inputs = layer.get("weight"), layer.get("input_tensors")
        if not weight:
            return None
        if not isinstance(weight, Mapping):
            _unsupported(where, "weights quantised in two stages")
        dtype, by = weight.get("dtype"), weight.get("qscheme")
        input_dtype = inputs.get("dtype") if isinstance(inputs, Mapping) else None
        if (dtype, by, weight.get("group_size")) == ("fp4", "per_group", 32):
            return Scheme(replace(MXFP4, activations=_MX_INPUTS if input_dtype == "fp4" else None))
        if dtype != "fp8_e4m3" or by not in ("per_tensor", "per_channel"):
            _unsupported(where, f"{dtype} weights {by}")
        activations = None
        if inputs and input_dtype == "fp8_e4m3":
            activations = FP8.activations if inputs.get("is_dynamic") else _STATIC_INPUTS
        return Scheme(replace(FP8, activations=activations), by.removeprefix("per_"))

    layers = (config.get("layer_quant_config") or {}).items()
    return Rules(
        [_excluded(config, "exclude"), *(([glob], scheme(glob, layer)) for glob, layer in layers)],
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
        _unsupported("its weights", f"{element} with a {scale} scale per {group}")
    return Rules([_excluded(config, "ignore")], Scheme(Packing(element, scale, (1, group))))


_DIALECTS: dict[str, Callable[[Config], Rules]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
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
