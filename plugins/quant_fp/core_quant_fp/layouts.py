"""How `core quantize` stores each packing. docs/quantization.md specifies these layouts."""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from core.weights import Packing, Weight
from core_quant_fp.dialects import FORMAT_VERSION
from core_quant_fp.recipes import FP8, MXFP4


def tensors(module: str, weight: Weight) -> dict[str, Tensor]:
    assert weight.scales is not None
    codes = {f"{module}.weight_packed": weight.data}
    if weight.packing == FP8:
        codes = {f"{module}.weight": weight.data.view(torch.float8_e4m3fn)}
    return codes | {f"{module}.weight_scale": weight.scales}


def quantization_config(packing: Packing, ignore: list[str]) -> dict[str, Any]:
    if packing != FP8 and replace(packing, activations=None) != MXFP4:
        return {
            "quant_method": "core_fp",
            "format_version": FORMAT_VERSION,
            "element": packing.element,
            "group_size": packing.block[1],
            "scale_dtype": packing.scale,
            "ignore": ignore,
        }
    common = {"type": "float", "num_bits": packing.bits, "symmetric": True, "dynamic": False}
    group: dict[str, Any] = {"targets": ["Linear"]}
    if packing == FP8:
        group["format"] = "float-quantized"
        group["weights"] = common | {"strategy": "channel"}
        group["input_activations"] = common | {"strategy": "token", "dynamic": True}
    else:
        group["format"] = "mxfp4-pack-quantized"
        grouping = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        group["weights"] = common | grouping
    return {
        "quant_method": "compressed-tensors",
        "format": group["format"],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
