"""The descriptor that formats produce and kernels match on, so that neither imports the other."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from msgspec import Struct
from torch import Tensor

from core.weights.integer import Integer
from core.weights.minifloat import Minifloat, unpack_bits

ScaleType = Literal["float32", "float16", "e8m0", "bfloat16", "e4m3fn", "int8"]
"""`e8m0` is a byte b that means 2^(b - 127). The others are held in torch's dtype of that name."""

_SCALE_DTYPES = {"e8m0": torch.uint8, "e4m3fn": torch.float8_e4m3fn}
_TENSORS = ("data", "scales", "offsets", "outer_scales", "outer_offsets", "order")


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
    """How a matrix is held in memory.

    A quantised weight is `(element - zero point) * scale * outer scale + offset * outer offset`,
    leaving out the terms that the packing does not have.
    """

    element: str
    """The name of a `Minifloat` or an `Integer`, or with no `scale`, of a torch dtype."""
    scale: ScaleType | None = None
    """The type of the scales that elements are multiplied by. None if it is not quantised."""
    block: tuple[int, int] = (1, 0)
    """The rows and columns that share a scale. 0 columns means the whole row. Blocks at the
    edges may be cropped."""
    activations: Activations | None = None
    offset: Literal["zero_point", "additive"] | None = None
    """What each block has beside its scale. A zero point is the code, in a byte, that means 0 for
    an unsigned integer. An additive offset has the type of the scales."""
    outer: Literal["float32", "float16"] | None = None
    """The type of a second level of scales, which multiply the first. Additive offsets then have
    a second level of their own."""
    outer_group: int = 0
    """How many of a row's columns share an outer scale: whole blocks, or 0 for all."""
    permuted: bool = False
    """Whether the columns are held in another order than the inputs: see `Weight.order`."""

    def __str__(self) -> str:
        if not self.scale:
            return self.element
        text = f"{self.element}*{self.scale}/{self.block[0]}x{self.block[1] or 'row'}"
        if self.outer:
            text += f"*{self.outer}/{self.outer_group or 'row'}"
        inputs = f"{self.activations.element}-inputs" if self.activations else ""
        return ",".join(filter(None, (text, self.offset, self.permuted * "permuted", inputs)))

    @property
    def minifloat(self) -> Minifloat:
        minifloat = Minifloat.named(self.element)
        assert minifloat, f"{self.element} is not a minifloat"
        return minifloat

    @property
    def integer(self) -> bool:
        """Whether the elements are quantised to integers."""
        return bool(self.scale and Integer.named(self.element))

    @property
    def element_type(self) -> Minifloat | Integer:
        """The type of a quantised packing's elements, which encodes and decodes them."""
        return Integer.named(self.element) or self.minifloat

    @property
    def bits(self) -> int:
        return self.element_type.bits if self.scale else getattr(torch, self.element).itemsize * 8

    @property
    def scale_dtype(self) -> torch.dtype:
        name = self.scale or "float32"
        return _SCALE_DTYPES.get(name) or getattr(torch, name)

    def data_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return outputs, -(-inputs * self.bits // 8) if self.scale else inputs

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, columns = self.block
        return -(-outputs // rows), -(-inputs // columns) if columns else 1

    def outer_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return outputs, -(-inputs // self.outer_group) if self.outer_group else 1

    def nbytes(self, outputs: int, inputs: int) -> int:
        tensors = _tensors(self, outputs, inputs, 1).values()
        return sum(rows * columns * dtype.itemsize for (rows, columns), dtype in tensors)


def _tensors(
    packing: Packing, outputs: int, inputs: int, stack: int
) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    """The shape and dtype of each tensor that a `Weight` of that packing has."""
    shape = (stack * outputs, inputs)
    if not packing.scale:
        return {"data": (shape, getattr(torch, packing.element))}
    tensors = {
        "data": (packing.data_shape(*shape), torch.uint8),
        "scales": (packing.scale_shape(*shape), packing.scale_dtype),
    }
    if packing.offset:
        dtype = torch.uint8 if packing.offset == "zero_point" else packing.scale_dtype
        tensors["offsets"] = (packing.scale_shape(*shape), dtype)
    if packing.outer:
        tensors["outer_scales"] = (packing.outer_shape(*shape), getattr(torch, packing.outer))
        if packing.offset == "additive":
            tensors["outer_offsets"] = tensors["outer_scales"]
    if packing.permuted:
        tensors["order"] = ((stack, inputs), torch.int32)
    return tensors


def scale_values(scales: Tensor) -> Tensor:
    """Stored scales of any type, as fp32."""
    if scales.dtype != torch.uint8:
        return scales.float()
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], or `stack` of them one below the other for a layer's experts.

    Codes lie in rows of bytes, as `pack_bits` leaves them. A repacked weight has a layout that only
    its kernel knows.
    """

    packing: Packing
    outputs: int
    inputs: int
    data: Tensor
    scales: Tensor | None = None
    input_scale: float = 1
    stack: int = 1
    _: KW_ONLY
    offsets: Tensor | None = None
    """Zero points or additive offsets, in the shape of `scales`."""
    outer_scales: Tensor | None = None
    outer_offsets: Tensor | None = None
    order: Tensor | None = None
    """For a permuted packing, int32 [stack, inputs]: which input each column multiplies. A shard
    has columns of zeros among its own, so the layer's input may be narrower than `inputs`."""

    @classmethod
    def empty(cls, packing: Packing, outputs: int, inputs: int, stack: int = 1) -> Self:
        tensors: dict[str, Any] = {
            name: torch.empty(shape, dtype=dtype)
            for name, (shape, dtype) in _tensors(packing, outputs, inputs, stack).items()
        }
        return cls(packing, outputs, inputs, stack=stack, **tensors)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that this weight has, by the names of their fields."""
        return {name: each for name in _TENSORS if (each := getattr(self, name)) is not None}

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: each.to(device) for name, each in self.tensors().items()}
        return replace(self, **moved)

    def scale_values(self) -> Tensor:
        assert self.scales is not None
        return scale_values(self.scales)

    def zero_codes(self) -> Tensor:
        """For each block, the code whose product with the scale is 0, in a byte."""
        assert self.scales is not None
        if self.packing.offset == "zero_point":
            assert self.offsets is not None
            return self.offsets
        element = self.packing.element_type
        zero = -element.minimum if isinstance(element, Integer) else 0
        return torch.full_like(self.scales, zero, dtype=torch.uint8)

    def group_scales(self, rows: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        """For each group of those rows, in fp32: what an element is multiplied by, and what is
        then added, if anything. Outer scales and zero points are folded in."""
        assert self.scales is not None
        rows = self._indices(rows)
        blocks = rows // self.packing.block[0]
        scales = self._times_outer(scale_values(self.scales[blocks]), self.outer_scales, rows)
        if self.offsets is None:
            return scales, None
        offsets = self.offsets[blocks].float()
        if self.packing.offset == "zero_point":
            return scales, -offsets * scales
        return scales, self._times_outer(offsets, self.outer_offsets, rows)

    def dequantize(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """Those rows' values, with their columns in the order of the inputs."""
        if self.scales is None:
            return self.data[rows].to(dtype)
        rows, element = self._indices(rows), self.packing.element_type
        values = element.decode(unpack_bits(self.data[rows], element.bits, self.inputs))
        scales, offsets = self.group_scales(rows)
        if self.packing.offset == "zero_point":  # subtracted first, which is exact
            values -= self._per_column(self.zero_codes()[rows // self.packing.block[0]])
            offsets = None
        values *= self._per_column(scales)
        if offsets is not None:
            values += self._per_column(offsets)
        if self.order is not None:
            order = self.order[rows // self.outputs].long()
            values = torch.zeros_like(values).scatter_add_(1, order, values)
        return values.to(dtype)

    def _indices(self, rows: slice | Tensor) -> Tensor:
        if isinstance(rows, Tensor):
            return rows
        return torch.arange(*rows.indices(len(self.data)), device=self.data.device)

    def _per_column(self, per_group: Tensor) -> Tensor:
        group = self.packing.block[1]
        return per_group.repeat_interleave(group, dim=1)[:, : self.inputs] if group else per_group

    def _times_outer(self, inner: Tensor, outer: Tensor | None, rows: Tensor) -> Tensor:
        if outer is None:
            return inner
        factors = outer[rows].float()
        if self.packing.outer_group:
            groups = self.packing.outer_group // self.packing.block[1]
            factors = factors.repeat_interleave(groups, dim=1)[:, : inner.shape[1]]
        return inner * factors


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
