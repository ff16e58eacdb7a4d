from dataclasses import dataclass

import torch
from msgspec import Struct


class Packing(Struct, frozen=True):
    """How a matrix is held in memory. Formats produce these and kernels match on them."""

    element: str
    """The name of a torch dtype."""

    def __str__(self) -> str:
        return self.element

    @property
    def bits(self) -> int:
        return getattr(torch, self.element).itemsize * 8

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * self.bits // 8


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs]. Once repacked, only its kernel can make sense of `data`."""

    packing: Packing
    outputs: int
    inputs: int
    data: torch.Tensor

    def dequantize(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.data[rows].to(dtype)
