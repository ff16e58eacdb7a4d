"""Chooses the layout and tile for a weight, and launches `matmul.multiply`."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from core.weights import Packing, Quantized, Weight
from core_triton import device
from core_triton.kernels import matmul
from core_triton.kernels.launch import cdiv, launch, register_limit, unit_stride
from core_triton.kernels.numerics import Format, format_of, view_fp8
from core_triton.kernels.routing import Alignment
from core_triton.planes import padded_inputs
from core_triton.tiles import Tile, matmul_class

_SCALED_TYPES = {"e2m1": "e2m1", "e4m3fn": "e4m3", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class WeightLayout:
    """How a weight and its input are stored, as a compile-time constant."""

    kind: str
    """`plain` is unquantised and `decoded` is converted in registers. `fp8`, `int8` and `scaled`
    (MXFP4 and MXFP8) are multiplied natively."""
    scaling: str
    """When the weight's scales are applied: `first` to its values, at each `step`, or `last`."""
    outputs: int
    inputs: int
    padded: int
    """Codes in a row, with its padding."""
    pitch: int
    """Elements of storage in a row."""
    format: Format | None
    height: int
    group: int
    """`height` rows by `group` inputs share a scale. A group of 0 is a whole row."""
    groups: int
    scale_type: str
    scale_format: Format | None
    offset: str
    outer: str
    """When outer scales are applied, if there are any: `first` or `last`."""
    outer_group: int
    outer_groups: int
    element_type: str
    input_type: str
    input_bits: int
    """4 if two inputs are packed into each element of their tensor, and otherwise 8."""
    input_group: int
    input_groups: int


def _method(packing: Packing, dtype: str, native_mx: bool) -> tuple[str, str]:
    """A layout's `kind` and `scaling`."""
    if not packing.scale:
        return "plain", ""
    scheme, group = packing.activations, packing.block[1]
    if native_mx and packing == Packing(packing.element, "e8m0", (1, 32), scheme):
        mx_inputs = scheme and (scheme.scale, scheme.group) == ("e8m0", 32)
        if packing.element == "e2m1" and (scheme or dtype in _SCALED_TYPES):
            return "scaled", ""
        if packing.element == "e4m3fn" and mx_inputs:
            return "scaled", ""
    later = "step" if group else "last"
    if scheme:
        return "int8" if packing.integer else "fp8", later
    one_scale_a_tile = group % 128 == 0 and packing.offset != "additive" and not packing.outer_group
    fits_fp16 = packing.integer or packing.minifloat.exponent <= 4
    return "decoded", later if one_scale_a_tile and fits_fp16 else "first"


@cache
def layout_of(
    packing: Packing, outputs: int, inputs: int, dtype: str, native_mx: bool
) -> WeightLayout:
    scheme, element = packing.activations, format_of(packing.element)
    padded = padded_inputs(inputs, packing.bits) if element else inputs
    # NVFP4's codes times its inner scales are exact in 16 bits, so its outer scale waits.
    outer = "first" if packing.outer_group or packing.offset == "additive" else "last"
    return WeightLayout(
        *_method(packing, dtype, native_mx),
        outputs=outputs,
        inputs=inputs,
        padded=padded,
        pitch=packing.data_shape(1, padded)[1],
        format=element,
        height=packing.block[0],
        group=packing.block[1],
        groups=packing.scale_shape(1, inputs)[1],
        scale_type=packing.scale or "",
        scale_format=format_of("e4m3fn") if packing.scale == "e4m3fn" else None,
        offset=packing.offset or "",
        outer=outer if packing.outer else "",
        outer_group=packing.outer_group,
        outer_groups=packing.outer_shape(1, inputs)[1],
        element_type=_SCALED_TYPES.get(packing.element, ""),
        input_type=_SCALED_TYPES.get(scheme.element if scheme else dtype, ""),
        input_bits=scheme.packing.bits if scheme else 8,
        input_group=scheme.group if scheme else 0,
        input_groups=scheme.packing.scale_shape(1, inputs)[1] if scheme else 0,
    )


def weight_arguments(weight: Weight) -> list[Tensor]:
    """The codes, and the four tables of `decoding.py`. The codes stand in for an absent one."""
    tables = (weight.scales, weight.offsets, weight.outer_scales, weight.outer_offsets)
    present = (weight.data if each is None else each for each in tables)
    as_bytes = (t.view(torch.uint8) if t.dtype == torch.float8_e4m3fn else t for t in present)
    return [view_fp8(weight.data, weight.packing.element), *as_bytes]


def layout_and_tile(weight: Weight, dtype: torch.dtype, size: int) -> tuple[WeightLayout, Tile]:
    name, shape = str(dtype).removeprefix("torch."), (weight.outputs, weight.inputs)
    layout = layout_of(weight.packing, *shape, name, "e2m1" in device.current.gpu.elements)
    description = f"{shape[0]}x{shape[1]} {weight.packing} {name}"
    kind = layout.kind
    if kind == "scaled" and not layout.input_group:
        kind = "decoded"  # MXFP4 is widened in registers, and its own tiles would not fit
    elif weight.packing.activations and weight.packing.bits == 8:
        kind = "fp8"  # both operands are bytes
    return layout, device.current.tiles.get(kind, size, description, dtype.itemsize // 2)


def multiply(
    x: Tensor | Quantized,
    weight: Weight,
    size: int,
    bias: Tensor | None = None,
    routed: tuple[Alignment, int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """x is [tokens, inputs]. For experts, `routed` is `align`'s result and its block size."""
    layout, tile = layout_and_tile(weight, x.dtype, size)
    if isinstance(x, Quantized):
        rows, x_scales = view_fp8(x.codes, x.packing.element), x.scales
    else:
        rows, x_scales = unit_stride(x), weight.data
    if routed:
        (order, blocks), block_rows = routed
        tokens, token_blocks = len(order), len(blocks)
    else:
        order = blocks = rows.new_empty(1, dtype=torch.int32)
        tokens, block_rows = len(rows), tile.rows
        token_blocks = cdiv(tokens, block_rows)
    if weight.order is not None:
        gathered = rows.new_empty(tokens, weight.inputs)
        columns = 4096 // block_rows
        launch(
            matmul.gather_inputs,
            (token_blocks, cdiv(weight.inputs, columns)),
            *(gathered, rows, weight.order, order, blocks),
            *(tokens, tokens // len(rows), rows.stride(0)),
            WIDTH=weight.inputs,
            GROUPED=bool(routed),
            ROWS=block_rows,
            COLUMNS=columns,
        )
        rows = gathered

    depth = max(tile.depth, 32)
    if layout.kind != "scaled" and layout.scaling != "first":  # a step must lie within one group
        depth = math.gcd(depth, layout.group, layout.input_group)
        if layout.offset == "zero_point" and not device.current.gpu.amd:
            depth = min(depth, 64)  # a deeper tile spills registers on the zero points
    programs = token_blocks * cdiv(weight.outputs, tile.columns)
    # A few tokens of a narrow layer would leave most of the device idle, so the inputs are split.
    splits = max(1, min(device.current.gpu.units // programs, weight.inputs // 512))

    out = rows.new_empty(tokens, weight.outputs, dtype=dtype or x.dtype)
    tiles = (programs, splits, block_rows, tile.columns)
    partial = rows.new_empty(tiles if splits > 1 else 1, dtype=torch.float32)
    # Before Hopper both operands pass through registers, and dequantising takes many more.
    may_spill = device.current.gpu.target.startswith("sm_8") and layout.kind == "decoded"
    launch(
        matmul.multiply,
        (programs, splits),
        *(out, partial, device.current.counters),
        *(rows, x_scales, *weight_arguments(weight), bias, order, blocks),
        *(tokens, token_blocks, tokens // len(rows), rows.stride(0)),
        W=layout,
        GROUPED=bool(routed),
        SPLIT=weight.inputs >= 1024,
        ROWS=block_rows,
        COLUMNS=tile.columns,
        DEPTH=depth,
        RUN=math.gcd(depth, layout.group),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **register_limit(tile.warps) if may_spill and size else {},
    )
    return out


def linear(x: Tensor | Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    rows = x if isinstance(x, Quantized) else x.reshape(-1, x.shape[-1])
    tokens = len(rows.codes if isinstance(rows, Quantized) else rows)
    if weight.inputs <= 256:  # with so few input features, the largest tile spills registers
        tokens = min(tokens, 256)
    out = multiply(rows, weight, matmul_class(tokens), bias)
    return out if isinstance(x, Quantized) else out.view(*x.shape[:-1], -1)


def linear_fp32(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """A router has few outputs, so a wide tile would leave the device idle."""
    return multiply(x, weight, matmul_class(min(len(x), 64)), bias, dtype=torch.float32)
