"""How `core quantize` stores each packing. docs/quantization.md specifies these layouts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from core.weights import Packing, Weight, pack_bits
from core_quant_fp import packed
from core_quant_fp.dialects import FORMAT_VERSION
from core_quant_fp.recipes import FP8, MXFP4
from core_quant_fp.schemes import NVFP4

Layout = Literal["compressed-tensors", "core_fp", "core_packed"]
"""A checkpoint's `quant_method`."""

_FP8_WEIGHTS = replace(FP8, activations=None)


def choose(packings: Iterable[Packing]) -> Layout:
    """The most widely read layout that holds all of these exactly."""
    distinct = {replace(each, activations=None) for each in packings}
    if all(map(_compressed_group, distinct)):
        return "compressed-tensors"
    first = distinct.pop()
    plain = first == Packing(first.element, first.scale, first.block) and not first.integer
    if not distinct and plain and first.scale in ("float16", "float32"):
        return "core_fp"
    return "core_packed"


def tensors(layout: Layout, module: str, weight: Weight) -> dict[str, Tensor]:
    named = {packed.SUFFIXES[field]: each for field, each in weight.tensors().items()}
    if layout == "compressed-tensors":
        named = _compressed_tensors(weight)
    return {f"{module}.{suffix}": each for suffix, each in named.items()}


def quantization_config(
    layout: Layout, modules: Mapping[str, Packing], ignore: list[str]
) -> dict[str, Any]:
    by_packing = defaultdict(list)
    for module, packing in modules.items():
        if packing.activations and packing.activations.scale == "static":  # its scale is not kept
            packing = replace(packing, activations=replace(packing.activations, scale="dynamic"))
        by_packing[packing].append(module)
    commonest = max(by_packing, key=lambda each: len(by_packing[each]))
    if layout == "core_fp":
        return {
            "quant_method": layout,
            "format_version": FORMAT_VERSION,
            "element": commonest.element,
            "group_size": commonest.block[1],
            "scale_dtype": commonest.scale,
            "ignore": ignore,
        }
    if layout == "core_packed":
        listed = [packed.Group(packing, names) for packing, names in by_packing.items()]
        groups = msgspec.to_builtins(listed)
        return {"quant_method": layout, "format_version": packed.VERSION, "groups": groups}

    # Named modules override the class of all linear layers. A head is covered only by name.
    heads = [module for module in by_packing[commonest] if module.endswith("lm_head")]
    by_packing[commonest] = ["Linear", *heads]
    groups = [
        {"targets": targets, **(_compressed_group(packing) or {})}
        for packing, targets in by_packing.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": layout,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
    }


def _compressed_group(packing: Packing) -> dict[str, Any] | None:
    """What compressed-tensors calls a packing, or None if it has no such scheme."""
    packing, group = replace(packing, activations=None), packing.block[1]
    weights = {"type": "float", "num_bits": packing.bits, "symmetric": True, "dynamic": False}
    weights |= {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    if packing == _FP8_WEIGHTS:
        inputs = weights | {"strategy": "token", "dynamic": True}
        return {"format": "float-quantized", "weights": weights, "input_activations": inputs}
    if packing == MXFP4:
        weights |= {"scale_dtype": "torch.uint8"}
        return {"format": "mxfp4-pack-quantized", "weights": weights}
    if packing == NVFP4:
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return {"format": "nvfp4-pack-quantized", "weights": weights}
    signed = packing.element.startswith("int")
    one_float_scale = packing.scale in ("float16", "bfloat16", "float32") and not packing.outer
    if packing.integer and one_float_scale and packing.offset == (None if signed else "zero_point"):
        weights |= {"type": "int", "symmetric": signed}
        return {"format": "pack-quantized", "weights": weights}
    return None


def _compressed_tensors(weight: Weight) -> dict[str, Tensor]:
    assert weight.scales is not None
    packing, named = weight.packing, {"weight_scale": weight.scales}
    if packing.element == "e4m3fn":
        return named | {"weight": weight.data.view(torch.float8_e4m3fn)}
    if weight.outer_scales is not None:
        (outer,) = weight.outer_scales.unique()  # a matrix has one global scale
        named["weight_global_scale"] = outer.reciprocal().view(1)
    if not packing.integer:
        return named | {"weight_packed": weight.data}
    if weight.offsets is not None:
        zeros = _as_words(pack_bits(weight.offsets.T, packing.bits))
        named["weight_zero_point"] = zeros.T.contiguous()
    shape = torch.tensor([weight.outputs, weight.inputs])
    return named | {"weight_packed": _as_words(weight.data), "weight_shape": shape}


def _as_words(data: Tensor) -> Tensor:
    return pad(data, (0, -data.shape[1] % 4)).flatten().view(torch.int32).view(len(data), -1)
