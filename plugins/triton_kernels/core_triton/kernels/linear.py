"""Chooses the layout and tile for a weight, and launches `matmul.multiply`."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from core.weights import Packing, Quantized, Weight
from core_triton import device
from core_triton.kernels import matmul
from core_triton.kernels.launch import cdiv, launch, unit_stride
from core_triton.kernels.numerics import Format, format_of, view_fp8
from core_triton.kernels.routing import Alignment
from core_triton.planes import padded_inputs
from core_triton.tiles import Tile, matmul_class

_SCALED_TYPES = {"e2m1": "e2m1", "e4m3fn": "e4m3", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class WeightLayout:
    """How a weight and its input are stored, as a compile-time constant."""

    kind: str
    """`plain` is unquantised and `decoded` is converted in registers. `fp8` and `scaled` (MXFP4)
    are multiplied natively."""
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
    input_type: str
    input_bits: int
    """4 if two inputs are packed into each element of their tensor, and otherwise 8."""
    input_group: int
    input_groups: int


@cache
def _layout(
    packing: Packing, outputs: int, inputs: int, dtype: str, native_mx: bool
) -> WeightLayout:
    scheme, (height, group), element = (
        packing.activations,
        packing.block,
        format_of(packing.element),
    )
    mx = (packing.element, packing.scale, group) == ("e2m1", "e8m0", 32)
    if not element:
        kind, scaling = "plain", ""
    elif mx and native_mx and (scheme or dtype in _SCALED_TYPES):
        kind, scaling = "scaled", ""
    elif not scheme and (0 < group < 128 or packing.minifloat.exponent > 4):
        kind, scaling = "decoded", "first"  # many scales to a tile, or codes too large for fp16
    else:
        kind, scaling = "fp8" if scheme else "decoded", "step" if group else "last"
    padded = padded_inputs(inputs, packing.bits) if element else inputs
    return WeightLayout(
        *(kind, scaling, outputs, inputs, padded, packing.data_shape(1, padded)[1], element),
        *(height, group, packing.scale_shape(1, inputs)[1]),
        _SCALED_TYPES.get(scheme.element if scheme else dtype, ""),
        *((scheme.packing.bits, scheme.group) if scheme else (8, 0)),
        scheme.packing.scale_shape(1, inputs)[1] if scheme else 0,
    )


def layout_and_tile(weight: Weight, dtype: torch.dtype, size: int) -> tuple[WeightLayout, Tile]:
    name, shape = str(dtype).removeprefix("torch."), (weight.outputs, weight.inputs)
    layout = _layout(weight.packing, *shape, name, "e2m1" in device.current.gpu.elements)
    description = f"{shape[0]}x{shape[1]} {weight.packing} {name}"
    # With 16-bit inputs, MXFP4 is widened in registers, and its own tiles would not fit.
    kind = "decoded" if layout.kind == "scaled" and not layout.input_group else layout.kind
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

    depth = max(tile.depth, 32)
    if layout.kind != "scaled" and layout.scaling != "first":  # a step must lie within one group
        depth = min(depth, layout.group or depth, layout.input_group or depth)
    programs = token_blocks * cdiv(weight.outputs, tile.columns)
    # A few tokens of a narrow layer would leave most of the device idle, so the inputs are split.
    splits = max(1, min(device.current.gpu.units // programs, weight.inputs // 512))

    out = rows.new_empty(tokens, weight.outputs, dtype=dtype or x.dtype)
    partial = rows.new_empty((splits, *out.shape) if splits > 1 else 1, dtype=torch.float32)
    launch(
        matmul.multiply,
        (programs, splits),
        *(out, partial, device.current.counters),
        *(rows, x_scales, view_fp8(weight.data, weight.packing.element)),
        *(weight.data if weight.scales is None else weight.scales, bias, order, blocks),
        *(tokens, token_blocks, tokens // len(rows), rows.stride(0)),
        W=layout,
        GROUPED=bool(routed),
        SPLIT=weight.inputs >= 1024,
        ROWS=block_rows,
        COLUMNS=tile.columns,
        DEPTH=depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def linear(x: Tensor | Quantized, weight: Weight, bias: Tensor | None) -> Tensor:
    rows = x if isinstance(x, Quantized) else x.reshape(-1, weight.inputs)
    tokens = len(rows.codes if isinstance(rows, Quantized) else rows)
    out = multiply(rows, weight, matmul_class(tokens), bias)
    return out if isinstance(x, Quantized) else out.view(*x.shape[:-1], -1)


def linear_fp32(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return multiply(x, weight, matmul_class(len(x)), bias, dtype=torch.float32)
