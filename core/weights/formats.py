"""Where a matrix lies in a checkpoint, and the interface of the formats that read it."""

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
    """One matrix of the checkpoint. A fused layer has several, and a layer of experts has many."""

    module: str
    outputs: int
    inputs: int
    role: Role = "linear"
    """An embedding that is also the head counts as the head."""
    transposed: bool = False
    """In full precision it is stored as [inputs, outputs], as GPT-2's are."""
    slab: tuple[str, int, int] | None = None
    """Set if it is stored in a stack of matrices: the tensor's name, its index, and the count."""
    row_share: Share | None = None
    """The rows that this rank holds. None means all."""
    column_share: Share | None = None
    """The columns that this rank holds. None means all."""
    section: tuple[int, int] = (0, 1)
    """If its matrix in `slab` holds several parts, such as gate and up: its index and the count."""
    interleaved: bool = False
    """Those parts alternate output by output, instead of following one another."""

    @property
    def rows(self) -> Share:
        return self.row_share or whole(self.outputs)

    @property
    def columns(self) -> Share:
        return self.column_share or whole(self.inputs)

    @property
    def tensor(self) -> str:
        return self.slab[0] if self.slab else f"{self.module}.weight"

    def as_stored(self, checkpoint: Checkpoint) -> "Part":
        """This part in the layout that the checkpoint really has.

        Releases of one model differ: a matrix of a `slab` may instead be a tensor of its own, or
        the stack may be transposed the other way.
        """
        if not self.slab:
            return self
        if any(f"{self.module}.{each}" in checkpoint for each in ("weight", "weight_packed")):
            return replace(self, transposed=False, slab=None, section=(0, 1), interleaved=False)
        if self.tensor in checkpoint:
            found, expected = checkpoint.describe(self.tensor)[1][1:], _stored_shape(self)
            if found != expected and found == expected[::-1]:
                return replace(self, transposed=not self.transposed)
        return self

    def stored_outputs(self, span: slice) -> slice:
        """Where those outputs lie in the stored matrix, which may hold other sections too."""
        index, count = self.section
        if self.interleaved:
            return slice(span.start * count + index, span.stop * count, count)
        return slice(span.start + index * self.outputs, span.stop + index * self.outputs, 1)

    def expect_bias(self, checkpoint: Checkpoint) -> None:
        """A bias is `{module}.bias`, or a row of the slab's `{tensor}_bias`."""
        if name := self._stacked_bias(checkpoint):
            assert self.slab
            checkpoint.expect(name, (self.slab[2], self.outputs * self.section[1]))
        else:
            checkpoint.expect(f"{self.module}.bias", (self.outputs,))

    def read_bias(self, checkpoint: Checkpoint) -> torch.Tensor:
        """This rank's share of the bias, in fp32 on the host, padded with zeros as its rows are."""
        bias = torch.zeros(self.rows.width)
        if name := self._stacked_bias(checkpoint):
            assert self.slab
            row = checkpoint.read(name, slice(self.slab[1], self.slab[1] + 1))[0]
            bias[: len(self.rows)] = row[self.stored_outputs(self.rows.span)]
        else:
            checkpoint.read_into(bias[: len(self.rows)], f"{self.module}.bias", self.rows.start)
        return bias

    def _stacked_bias(self, checkpoint: Checkpoint) -> str | None:
        stacked = self.slab and f"{self.module}.bias" not in checkpoint
        return f"{self.tensor}_bias" if stacked else None


@dataclass(frozen=True)
class Window:
    """The rows and columns of a part to read. It may be empty."""

    rows: slice
    columns: slice
    widest: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Set if other ranks hold the rest of each row. It is an all-reduce that takes the maximum, so
    either every rank calls it or none does."""

    @classmethod
    def of(cls, part: Part) -> "Window":
        return cls(part.rows.span, part.columns.span)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def aligned(self, part: Part, packing: Packing) -> "Window":
        """The smallest window around this one that has whole blocks and whole bytes."""

        def widen(span: slice, unit: int, size: int) -> slice:
            if span.start == span.stop:
                return slice(0, 0)
            return slice(span.start // unit * unit, min(-(-span.stop // unit) * unit, size))

        unit = math.lcm(packing.block[1] or 1, packing.outer_group or 1, 8) if packing.scale else 1
        if packing.permuted:  # any input may be in any column
            unit = part.inputs
        rows = widen(self.rows, packing.block[0], part.outputs)
        return replace(self, rows=rows, columns=widen(self.columns, unit, part.inputs))

    def within(self, other: "Window") -> tuple[slice, slice]:
        """Where this lies in what was read for `other`."""
        top, left = self.rows.start - other.rows.start, self.columns.start - other.columns.start
        return slice(top, top + self.shape[0]), slice(left, left + self.shape[1])


class WeightFormat(ABC):
    """A reader of a checkpoint's matrices, which Core then fuses and adapts to the device."""

    checkpoint: Checkpoint
    quantized = False
    """Whether the checkpoint itself is quantised."""
    granule = 16
    """An MLP's width is split among ranks at multiples of this. Every block size must divide it."""
    knows_all_packings = False
    """For a format of -q: whether its source may have integer elements, offsets, outer scales and
    the like. One that uses only `Window.aligned` and `Weight.dequantize` on them can say so."""

    @abstractmethod
    def plan(self, part: Part) -> Packing:
        """Check the part's tensors without reading them, and say how it is packed."""

    @abstractmethod
    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        """Read a window of the part into host memory. It begins on a block and on a byte."""

    def column_order(self, part: Part) -> torch.Tensor | None:
        """For a part with a permuted packing, the `order` that `read` will give it, as [inputs]."""
        return None


class Unquantized(WeightFormat):
    """The format of a checkpoint in fp32, fp16 or bf16."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def plan(self, part: Part) -> Packing:
        part = part.as_stored(self.checkpoint)
        rows, columns = _stored_shape(part)
        count = part.slab[2] if part.slab else 1
        dtype = self.checkpoint.expect(part.tensor, (count * rows, columns))
        if dtype not in FULL_PRECISION:
            raise StartupError(
                f"{part.tensor} is stored as {dtype}, but config.json has no quantization_config "
                "that says how to read it. Use the checkpoint's own config."
            )
        return Packing(str(dtype).removeprefix("torch."))

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        part = part.as_stored(self.checkpoint)
        weight = Weight.empty(packing, *window.shape)
        outputs = part.stored_outputs(window.rows)
        # Interleaved outputs are read together with those between them, which are then dropped.
        run = weight.data
        if outputs.step > 1:
            run = run.new_empty(max(0, outputs.stop - outputs.start), window.shape[1])
        top = part.slab[1] * _stored_shape(part)[0] if part.slab else 0
        if part.transposed:
            self.checkpoint.read_into(run.T, part.tensor, top + window.columns.start, outputs.start)
        else:
            self.checkpoint.read_into(run, part.tensor, top + outputs.start, window.columns.start)
        if outputs.step > 1:
            weight.data.copy_(run[:: outputs.step])
        return weight


def _stored_shape(part: Part) -> tuple[int, int]:
    """The rows and columns of the full-precision matrix that holds the part."""
    outputs = part.outputs * part.section[1]
    return (part.inputs, outputs) if part.transposed else (outputs, part.inputs)
