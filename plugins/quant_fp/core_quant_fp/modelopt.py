"""The settings that NVIDIA's ModelOpt writes, in config.json or in hf_quant_config.json."""

from collections import defaultdict

from msgspec.structs import replace

from core.weights import Activations
from core_quant_fp.recipes import FP8
from core_quant_fp.schemes import (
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

_BLOCKS = Scheme(replace(FP8, block=(128, 128), activations=Activations("e4m3fn", 128)))
_ALGORITHMS = {
    "NVFP4": Scheme(NVFP4),
    "W4A16_NVFP4": Scheme(NVFP4),
    "MXFP8": Scheme(replace(MXFP8, activations=MXFP8_INPUTS)),
    "FP8": Scheme(replace(FP8, activations=STATIC_INPUTS), "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, "channel"),
    "FP8_PB_WO": _BLOCKS,
    "FP8_BLOCK_SCALES": _BLOCKS,
}


def rules(config: Config) -> Rules:
    config = config.get("quantization") or config
    exclusions = excluded(config, "exclude_modules", "ignore")
    if config["quant_algo"] is None:  # only the KV cache is quantised
        return Rules([], None)
    if config["quant_algo"] != "MIXED_PRECISION":
        return Rules([exclusions], _scheme("every layer", config))
    modules = defaultdict(list)
    for module, layer in config["quantized_layers"].items():
        modules[_scheme(module, layer)].append(module)
    return Rules([exclusions, *((names, scheme) for scheme, names in modules.items())], None)


def _scheme(where: str, layer: Config) -> Scheme:
    algorithm, group = str(layer["quant_algo"]).upper(), layer.get("group_size")
    scheme = _ALGORITHMS.get(algorithm)
    if not scheme or (group and scheme.packing.block[1] not in (0, group)):
        unsupported(where, algorithm + (f" in groups of {group}" if group else ""))
    return scheme
