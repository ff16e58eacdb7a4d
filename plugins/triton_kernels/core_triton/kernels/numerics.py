"""Dots, casts and minifloats. `dot` and `narrow` work around faults in Triton's interpreter."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from core.weights import Integer, Minifloat
from core_triton import device

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b, summed in fp32."""
    if _INTERPRETED and a.dtype == tl.bfloat16:  # it multiplies bf16 as if it were integers
        out = tl.dot(a.to(tl.float32), b.to(tl.float32), sums)
    elif a.dtype == tl.float32:
        out = tl.dot(a, b, sums, input_precision="ieee")
    elif a.dtype.is_fp8():  # Hopper accumulates fp8 imprecisely, so limit that to one tile
        out = tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    else:
        out = tl.dot(a, b, sums)
    return out


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert fp32 to a torch dtype, rounding to the nearest value."""
    if _INTERPRETED and dtype == tl.bfloat16:  # it truncates
        bits = x.to(tl.uint32, bitcast=True)
        out = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        out = x.to(dtype)
    return out


@triton.jit
def narrow_exact(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert fp32 values that `dtype` holds exactly."""
    if dtype == tl.bfloat16:  # before gfx950, AMD rounds to bf16 in software
        out = (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        out = x.to(dtype)
    return out


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """A series serves near zero, where the closed form would cancel."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.03, series, 1 - 2 / (1 + tl.exp(2 * x)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """A series stands in for log1p, which Triton's interpreter lacks."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-1 / 2 + small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@dataclass(frozen=True)
class Format:
    """A `Minifloat` or an `Integer`, as a compile-time constant."""

    bits: int
    mantissa: int
    bias: int
    """That of the exponent, or for an integer, the code of 0."""
    maximum: float
    negative_zero: bool
    integer: bool = False


@cache
def format_of(element: str) -> Format | None:
    if integer := Integer.named(element):
        return Format(
            integer.bits, 0, -integer.minimum, float(integer.maximum), False, integer=True
        )
    if not (m := Minifloat.named(element.removeprefix("float8_"))):
        return None
    return Format(m.bits, m.mantissa, m.bias, m.maximum, m.suffix != "fnuz")


def view_fp8(codes: torch.Tensor, element: str) -> torch.Tensor:
    """View fp8 codes as fp8 if this GPU converts that type, and otherwise as bytes to decode."""
    name = element.removeprefix("float8_")
    if name not in ("e4m3fn", "e4m3fnuz"):
        return codes
    native = name in device.current.gpu.elements
    return codes.view(getattr(torch, f"float8_{name}") if native else torch.uint8)


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The int32 codes nearest to fp32 values."""
    if FORMAT.integer:  # the last place of an fp32 near 1.5 * 2^23 is 1, so the sum rounds x
        rounded = tl.minimum(tl.maximum(x, -FORMAT.bias), FORMAT.maximum) + 12582912.0
        out = (rounded.to(tl.int32, bitcast=True) + FORMAT.bias) & 255
    else:
        out = _encode_minifloat(x, FORMAT)
    return out


@triton.jit
def _encode_minifloat(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`Minifloat.encode`, in integer arithmetic so that it is exact on every target."""
    LEAST: tl.constexpr = 128 - FORMAT.bias
    SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
    size = tl.minimum(tl.abs(x), FORMAT.maximum)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LEAST)
    rounder = ((exponent + (23 - FORMAT.mantissa)) << 23) + ((exponent - LEAST) << FORMAT.mantissa)
    codes = (size + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) & (SIGN - 1)
    signs = (x.to(tl.int32, bitcast=True) >> 31) & SIGN
    if not FORMAT.negative_zero:
        signs = tl.where(codes > 0, signs, 0)
    return codes | signs


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The fp32 values of codes."""
    if FORMAT.integer:  # as the low bits of 2^23, which spares a slow conversion
        shifted = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        out = shifted - (8388608.0 + FORMAT.bias)
    else:
        out = _decode_minifloat(codes, FORMAT)
    return out


@triton.jit
def _decode_minifloat(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Shifting a code's bits into an fp32 gives its value, subnormals included, but for a power
    of two that corrects the exponent's bias."""
    SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
    wide = codes.to(tl.int32)
    bits = ((wide & (SIGN - 1)) << (23 - FORMAT.mantissa)) | ((wide & SIGN) << (32 - FORMAT.bits))
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT.bias)


@triton.jit
def widen(x: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Convert stored values, or codes that `dtype` holds exactly, to a dot's operand."""
    if x.dtype.is_int():
        out = narrow_exact(decode(x, FORMAT), dtype)
    elif x.dtype == dtype or x.dtype.is_fp8():
        out = x.to(dtype)
    else:
        out = narrow(x.to(tl.float32), dtype)
    return out


@triton.jit
def scale_value(stored: tl.tensor) -> tl.tensor:
    """A stored scale as fp32. An integer scale is an e8m0 exponent."""
    if stored.dtype.is_int():
        out = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        out = stored.to(tl.float32)
    return out
