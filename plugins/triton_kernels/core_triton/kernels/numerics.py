"""Dots, casts and minifloats. `dot` and `narrow` alone know of the interpreter's faults."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from core.weights import Minifloat
from core_triton import device

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b, summed in fp32."""
    if _INTERPRETED and a.dtype == tl.bfloat16:  # it would multiply the bits as integers
        out = tl.dot(a.to(tl.float32), b.to(tl.float32), sums)
    elif a.dtype == tl.float32:
        out = tl.dot(a, b, sums, input_precision="ieee")
    elif a.dtype.is_fp8():  # Hopper sums fp8 coarsely, so one tile is as far as that may go
        out = tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    else:
        out = tl.dot(a, b, sums)
    return out


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to a torch dtype, rounded to the nearest."""
    if _INTERPRETED and dtype == tl.bfloat16:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        out = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        out = x.to(dtype)
    return out


@dataclass(frozen=True)
class Format:
    """A `Minifloat` as a kernel's constant."""

    bits: int
    mantissa: int
    bias: int
    maximum: float
    negative_zero: bool


@cache
def format_of(element: str) -> Format | None:
    if not (m := Minifloat.named(element.removeprefix("float8_"))):
        return None
    return Format(m.bits, m.mantissa, m.bias, m.maximum, m.suffix != "fnuz")


def for_reading(codes: torch.Tensor, element: str) -> torch.Tensor:
    """fp8 codes as fp8 where the hardware converts it, and as bytes where Triton cannot."""
    name = element.removeprefix("float8_")
    if name not in ("e4m3fn", "e4m3fnuz"):
        return codes
    native = name in device.current.gpu.elements
    return codes.view(getattr(torch, f"float8_{name}") if native else torch.uint8)


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """As `Minifloat.encode`. In integers, it is exact and the same on every target."""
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
    """The fp32 values of codes. Laid into an fp32, a code is only off by the difference in bias,
    and its subnormals fall on fp32's."""
    SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
    wide = codes.to(tl.int32)
    bits = ((wide & (SIGN - 1)) << (23 - FORMAT.mantissa)) | ((wide & SIGN) << (32 - FORMAT.bits))
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT.bias)


@triton.jit
def widen(x: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Stored values, or codes that fit `dtype` exactly, as a dot's operand."""
    if x.dtype.is_int():
        values = decode(x, FORMAT)
        if dtype == tl.bfloat16:  # before gfx950, AMD rounds to bf16 in software
            out = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(dtype, bitcast=True)
        else:
            out = values.to(dtype)
    elif x.dtype == dtype or x.dtype.is_fp8():
        out = x.to(dtype)
    else:
        out = narrow(x.to(tl.float32), dtype)
    return out


@triton.jit
def scale_value(stored: tl.tensor) -> tl.tensor:
    """As fp32. A byte is an e8m0."""
    if stored.dtype.is_int():
        out = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        out = stored.to(tl.float32)
    return out
