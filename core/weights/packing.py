"""The descriptor that formats produce and kernels match on, so that neither imports the other."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from msgspec import Struct
from torch import Tensor

from core.weights.minifloat import Minifloat, unpack_bits

ScaleType = Literal["float32", "float16", "e8m0"]
"""`e8m0` is a byte b that means 2^(b - 127)."""


class Activations(Struct, frozen=True):
    """How a layer's input is quantised before the multiply, on platforms that support it."""

    element: str
    group: int = 0
    """How many of a token's values share a scale. 0 is all of them."""
    scale: Literal["dynamic", "static", "power_of_two", "e8m0"] = "dynamic"
    """`static` is the weight's `input_scale`; `power_of_two` rounds a dynamic one up."""

    def __str__(self) -> str:
        return f"{self.element}/{self.group or 'token'},{self.scale}"

    @property
    def packing(self) -> "Packing":
        return Packing(self.element, "e8m0" if self.scale == "e8m0" else "float32", (1, self.group))


class Packing(Struct, frozen=True):
    """How a matrix is held in memory."""

    element: str
    """The name of a torch dtype, or of a `Minifloat`."""
    scale: ScaleType | None = None
    """The type of the scales that minifloats are multiplied by. None if it is not quantised."""
    block: tuple[int, int] = (1, 0)
    """The rows and columns that share a scale. 0 columns means the whole row. Blocks at the
    edges may be cropped."""
    activations: Activations | None = None

    def __str__(self) -> str:
        if not self.scale:
            return self.element
        inputs = f",{self.activations.element}-inputs" if self.activations else ""
        return f"{self.element}*{self.scale}/{self.block[0]}x{self.block[1] or 'row'}{inputs}"

    @property
    def minifloat(self) -> Minifloat:
        minifloat = Minifloat.named(self.element)
        assert minifloat, f"{self.element} is not quantised"
        return minifloat

    @property
    def bits(self) -> int:
        return self.minifloat.bits if self.scale else getattr(torch, self.element).itemsize * 8

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.scale == "e8m0" else getattr(torch, self.scale or "float32")

    def data_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return outputs, -(-inputs * self.bits // 8) if self.scale else inputs

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, columns = self.block
        return -(-outputs // rows), -(-inputs // columns) if columns else 1

    def nbytes(self, outputs: int, inputs: int) -> int:
        rows, columns = self.scale_shape(outputs, inputs) if self.scale else (0, 0)
        return outputs * -(-inputs * self.bits // 8) + rows * columns * self.scale_dtype.itemsize


def scale_values(scales: Tensor) -> Tensor:
    """Stored scales of any type, as fp32."""
    if scales.dtype != torch.uint8:
        return scales.float()
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], or `stack` of them one below the other for a layer's experts.

    Minifloat codes lie in rows of bytes, as `pack_bits` leaves them. A repacked weight has a layout
    that only its kernel knows.
    """

    packing: Packing
    outputs: int
    inputs: int
    data: Tensor
    scales: Tensor | None = None
    input_scale: float = 1
    stack: int = 1

    @classmethod
    def empty(cls, packing: Packing, outputs: int, inputs: int, stack: int = 1) -> Self:
        rows = stack * outputs
        dtype = torch.uint8 if packing.scale else getattr(torch, packing.element)
        data = torch.empty(packing.data_shape(rows, inputs), dtype=dtype)
        shape = packing.scale_shape(rows, inputs)
        scales = torch.empty(shape, dtype=packing.scale_dtype) if packing.scale else None
        return cls(packing, outputs, inputs, data, scales, stack=stack)

    def to(self, device: torch.device) -> Self:
        scales = None if self.scales is None else self.scales.to(device)
        return replace(self, data=self.data.to(device), scales=scales)

    def scale_values(self) -> Tensor:
        assert self.scales is not None
        return scale_values(self.scales)

    def dequantize(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.data[rows].to(dtype)
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(len(self.data)), device=self.data.device)
        minifloat, (height, width) = self.packing.minifloat, self.packing.block
        values = minifloat.decode(unpack_bits(self.data[rows], minifloat.bits, self.inputs))
        scales = scale_values(self.scales[rows // height])
        if width:
            scales = scales.repeat_interleave(width, dim=1)[:, : self.inputs]
        return (values * scales).to(dtype)


class Quantized(NamedTuple):
    """Quantised activations [tokens, width], with codes and scales laid out as a `Weight`'s."""

    codes: Tensor
    scales: Tensor
    packing: Packing
    width: int
    dtype: torch.dtype
    """The dtype before quantising, which is also that of a multiply's result."""

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        rows = Weight(self.packing, len(self.codes), self.width, self.codes, self.scales)
        return rows.dequantize(slice(None), dtype or self.dtype)
