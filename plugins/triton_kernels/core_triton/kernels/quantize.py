"""Quantises activations, as the last stage of a norm or activation kernel."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from core.weights import Activations, Quantized
from core_triton.kernels.numerics import Format, encode, format_of, scale_value


@dataclass(frozen=True)
class Scheme:
    """An `Activations` scheme, as a compile-time constant."""

    format: Format
    group: int
    rule: str


@cache
def scheme_of(activations: Activations) -> Scheme:
    element = format_of(activations.element)
    assert element
    return Scheme(element, activations.group, activations.scale)


def empty_quantized(x: torch.Tensor, rows: int, width: int, scheme: Activations) -> Quantized:
    packing = scheme.packing
    codes = x.new_empty(packing.data_shape(rows, width), dtype=torch.uint8)
    scales = x.new_empty(packing.scale_shape(rows, width), dtype=packing.scale_dtype)
    return Quantized(codes, scales, packing, width, x.dtype)


@triton.jit
def _scales(absmax: tl.tensor, static_scale: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The scales for groups with these absolute maxima, in the type that is stored."""
    if SCHEME.rule == "static":
        out = tl.full(absmax.shape, 1, tl.float32) * static_scale
    elif SCHEME.rule == "e8m0" and SCHEME.format.bits == 4:
        exponents = ((absmax.to(tl.int32, bitcast=True) + (1 << 21)) >> 23) - 2
        out = tl.minimum(tl.maximum(exponents, 1), 254).to(tl.uint8)
    else:
        exact = tl.div_rn(tl.maximum(absmax, 1e-4), SCHEME.format.maximum)
        exponents = (exact.to(tl.int32, bitcast=True) + ((1 << 23) - 1)) >> 23
        if SCHEME.rule == "dynamic":
            out = exact
        elif SCHEME.rule == "e8m0":
            out = exponents.to(tl.uint8)
        else:
            out = scale_value(exponents)
    return out


@triton.jit
def store_quantized(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    row_absmax: tl.tensor,
    static_scale: tl.tensor,
    WIDTH: tl.constexpr,
    SCHEME: tl.constexpr,
) -> None:
    """Quantise the fp32 tile x, and store its codes and scales.

    x covers `rows` [n, 1] from column `start`, and holds zeros past the width. `row_absmax` [n, 1]
    is used only by a scheme that has one dynamic scale for each row.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if SCHEME.group:
        GROUPS: tl.constexpr = (WIDTH + SCHEME.group - 1) // SCHEME.group
        grouped = tl.reshape(x, (ROWS, COLUMNS // SCHEME.group, SCHEME.group))
        stored = _scales(tl.max(tl.abs(grouped), 2), static_scale, SCHEME)
        at = start // SCHEME.group + tl.arange(0, COLUMNS // SCHEME.group)[None, :]
        tl.store(scales + rows * GROUPS + at, stored, live & (at < GROUPS))
        scaled = tl.reshape(tl.div_rn(grouped, scale_value(stored)[:, :, None]), (ROWS, COLUMNS))
    else:
        stored = _scales(row_absmax, static_scale, SCHEME)
        tl.store(scales + rows, stored, live)
        scaled = tl.div_rn(x, scale_value(stored))

    PER_BYTE: tl.constexpr = 8 // SCHEME.format.bits
    BYTES: tl.constexpr = (WIDTH + PER_BYTE - 1) // PER_BYTE
    FORMAT: tl.constexpr = SCHEME.format
    out = encode(scaled, FORMAT)
    if PER_BYTE == 2:
        low, high = tl.split(tl.reshape(out, (ROWS, COLUMNS // 2, 2)))
        out = low | (high << 4)
    byte = start // PER_BYTE + tl.arange(0, COLUMNS // PER_BYTE)[None, :]
    tl.store(codes + rows * BYTES + byte, out.to(tl.uint8), live & (byte < BYTES))
