import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from core.errors import StartupError
from core.parallel.shares import Share, whole
from core.weights.checkpoint import Checkpoint
from core.weights.packing import Packing, Weight

Role = Literal["linear", "head", "embedding", "router"]
FULL_PRECISION = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Part:
    """One matrix of the checkpoint. A fused layer has several, and a layer of experts many."""

    module: str
    outputs: int
    inputs: int
    role: Role = "linear"
    """An embedding that is also the head counts as the head."""
    transposed: bool = False
    """In full precision it is stored as [inputs, outputs], as GPT-2's are."""
    slab: tuple[str, int, int] | None = None
    """In full precision it is one of several in a tensor: that tensor's name, which, of how
    many."""
    row_share: Share | None = None
    column_share: Share | None = None
    """What this rank holds of it, if not all."""

    @property
    def rows(self) -> Share:
        return self.row_share or whole(self.outputs)

    @property
    def columns(self) -> Share:
        return self.column_share or whole(self.inputs)

    @property
    def tensor(self) -> str:
        return self.slab[0] if self.slab else f"{self.module}.weight"


@dataclass(frozen=True)
class Window:
    """The rows and columns of a part to read. It may be empty."""

    rows: slice
    columns: slice
    widest: Callable[[torch.Tensor], torch.Tensor] | None = None
    """If other ranks hold the rest of each row: the maximum of a tensor over all of them. Either
    every rank calls it, or none."""

    @classmethod
    def of(cls, part: Part) -> "Window":
        return cls(part.rows.span, part.columns.span)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def aligned(self, part: Part, packing: Packing) -> "Window":
        """Widened to whole blocks and bytes."""

        def widen(span: slice, unit: int, size: int) -> slice:
            if span.start == span.stop:
                return slice(0, 0)
            return slice(span.start // unit * unit, min(-(-span.stop // unit) * unit, size))

        unit = math.lcm(packing.block[1] or 1, 8) if packing.scale else 1
        rows = widen(self.rows, packing.block[0], part.outputs)
        return replace(self, rows=rows, columns=widen(self.columns, unit, part.inputs))

    def within(self, other: "Window") -> tuple[slice, slice]:
        """Where this lies in what was read for `other`."""
        top, left = self.rows.start - other.rows.start, self.columns.start - other.columns.start
        return slice(top, top + self.shape[0]), slice(left, left + self.shape[1])


class WeightFormat(ABC):
    """Turns a checkpoint's tensors into weights. Core fuses them, and adapts them to the device."""

    checkpoint: Checkpoint
    quantized = False
    """Whether the checkpoint itself is."""
    granule = 16
    """An MLP's width is cut among ranks at multiples of this. Every block should divide it."""

    @abstractmethod
    def plan(self, part: Part) -> Packing:
        """Check the part's tensors without reading them, and say how it is packed."""

    @abstractmethod
    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        """Read a window of the part into host memory. It begins on a block and on a byte."""


class Unquantized(WeightFormat):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def plan(self, part: Part) -> Packing:
        rows, columns = (
            (part.inputs, part.outputs) if part.transposed else (part.outputs, part.inputs)
        )
        dtype = self.checkpoint.expect(
            part.tensor, (rows * (part.slab[2] if part.slab else 1), columns)
        )
        if dtype not in FULL_PRECISION:
            raise StartupError(
                f"{part.tensor} is stored as {dtype}, but config.json has no quantization_config "
                "that says how to read it. Use the checkpoint's own config."
            )
        return Packing(str(dtype).removeprefix("torch."))

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        weight = Weight.empty(packing, *window.shape)
        out, row, column = weight.data, window.rows.start, window.columns.start
        if part.transposed:
            out, row, column = out.T, column, row
        if part.slab:
            row += part.slab[1] * (part.inputs if part.transposed else part.outputs)
        self.checkpoint.read_into(out, part.tensor, row, column)
        return weight
