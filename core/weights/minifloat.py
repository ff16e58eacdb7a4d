"""Floating-point types of a few bits, and the bit-packing of their codes."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Minifloat:
    """A float type such as `e2m1`: sign, exponent and mantissa, with subnormals and no infinity.

    With no suffix every code is finite. `fn` spends the top code on NaN. `fnuz` spends negative
    zero on it instead, and has a bias greater by one.
    """

    exponent: int
    mantissa: int
    suffix: str = ""

    @staticmethod
    @cache
    def named(name: str) -> "Minifloat | None":
        match = re.fullmatch(r"e([1-7])m(\d)(fn|fnuz|)", name)
        return Minifloat(int(match[1]), int(match[2]), match[3]) if match else None

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return (1 << (self.exponent - 1)) - (self.suffix != "fnuz")

    @cached_property
    def values(self) -> Tensor:
        """What each code means, in fp32."""
        steps = 1 << self.mantissa
        positive = [
            math.ldexp(fraction / steps + (power > 0), max(power, 1) - self.bias)
            for power in range(1 << self.exponent)
            for fraction in range(steps)
        ]
        if self.suffix == "fn":
            positive[-1] = math.nan
        negative = [-value for value in positive]
        if self.suffix == "fnuz":
            negative[0] = math.nan
        return torch.tensor(positive + negative, dtype=torch.float32, device="cpu")

    @cached_property
    def maximum(self) -> float:
        return self.values.nan_to_num(0).max().item()

    def decode(self, codes: Tensor) -> Tensor:
        return _table(self, codes.device)[codes.int()]

    def encode(self, x: Tensor) -> Tensor:
        """The int32 code nearest to each fp32 value. Ties go to the even code; excess saturates."""
        size, least = x.abs().clamp_(max=self.maximum), 128 - self.bias
        # Add a float so large that its last place is one step of our grid at this size, and whose
        # low bits hold the code of the binade below. The sum's low bits are then the rounded code.
        exponent = (size.view(torch.int32) >> 23).clamp_(min=least)
        offset = ((23 - self.mantissa) << 23) - (least << self.mantissa)
        rounder = exponent.mul_((1 << 23) + (1 << self.mantissa)).add_(offset)
        sign_bit = 1 << (self.bits - 1)
        codes = size.add_(rounder.view(torch.float32)).view(torch.int32).bitwise_and_(sign_bit - 1)
        signs = (x.view(torch.int32) >> 31).bitwise_and_(sign_bit)
        return codes.bitwise_or_(signs * (codes > 0) if self.suffix == "fnuz" else signs)


@cache
def _table(minifloat: Minifloat, device: torch.device) -> Tensor:
    """The values on a device. They are cached, since a captured step cannot copy from the host."""
    return minifloat.values.to(device)


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def _regroup(items: Tensor, count: int, bits: int, new_count: int, new_bits: int) -> Tensor:
    """Repack every `count` items of `bits` bits into `new_count` items of `new_bits` bits."""
    if count == new_count:
        return items
    padded = torch.nn.functional.pad(items, (0, -items.shape[1] % count))
    padded = padded.to(torch.int32 if count * bits < 32 else torch.int64)
    words = padded[:, ::count]
    for i in range(1, count):
        words = words | padded[:, i::count] << (i * bits)
    pieces = [(words >> (i * new_bits)) & ((1 << new_bits) - 1) for i in range(new_count)]
    return torch.stack(pieces, dim=-1).flatten(1)


def _pack_bytes(codes: Tensor, bits: int) -> Tensor:
    """A quicker way for whole words of 8 codes, which closes the gaps within each word."""
    words = codes.flatten().clone().view(torch.int64)
    for width, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        words = (words & mask) | (words & ~mask) >> width * (8 - bits)
    return words.view(torch.uint8).view(-1, 8)[:, :bits].reshape(len(codes), -1)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Codes [rows, n] as bytes [rows, ceil(n * bits / 8)], the first code in the lowest bits."""
    if codes.dtype == torch.uint8 and bits < 8 and codes.numel() and codes.shape[1] % 8 == 0:
        return _pack_bytes(codes, bits)
    count, size = _period(bits)
    return _regroup(codes, count, bits, size, 8)[:, : -(-codes.shape[1] * bits // 8)].byte()


def unpack_bits(data: Tensor, bits: int, length: int) -> Tensor:
    """The inverse of `pack_bits`, for rows of `length` codes."""
    count, size = _period(bits)
    return _regroup(data, size, 8, count, bits)[:, :length]
