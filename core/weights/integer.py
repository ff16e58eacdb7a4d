"""Integer types of 2 to 8 bits."""

import re
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Integer:
    """An integer type such as `int4` or `uint4`. The code 0 is its lowest value.

    A signed type is thus stored with a bias of 2^(bits - 1), as GPTQ, GGUF and compressed-tensors
    store theirs, and not in two's complement.
    """

    bits: int
    signed: bool

    @staticmethod
    @cache
    def named(name: str) -> "Integer | None":
        match = re.fullmatch(r"(u?)int([2-8])", name)
        return Integer(int(match[2]), not match[1]) if match else None

    @property
    def minimum(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def maximum(self) -> int:
        return self.minimum + (1 << self.bits) - 1

    @property
    def values(self) -> Tensor:
        """What each code means, in fp32."""
        return torch.arange(self.minimum, self.maximum + 1, dtype=torch.float32, device="cpu")

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float() + self.minimum

    def encode(self, x: Tensor) -> Tensor:
        """The int32 code nearest each fp32 value. Ties go to even, and excess saturates."""
        return x.round().clamp_(self.minimum, self.maximum).int().sub_(self.minimum)
