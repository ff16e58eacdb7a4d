"""The checkpoint and the format through which a model reads an update of its weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from core.errors import CoreError
from core.weights import Checkpoint, Packing, Part, Weight, WeightFormat, Window

_PIECE_ELEMENTS = 1 << 23
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")


class UpdateCheckpoint(Checkpoint):
    """Several checkpoints as one, newest first. A tensor comes from the first that has it."""

    def __init__(self, checkpoints: Sequence[Checkpoint], hidden: Sequence[str] = ()) -> None:
        """It denies having the `hidden` tensors."""
        self.newest, self._checkpoints = checkpoints[0], checkpoints
        self._hidden = {each.stored_name(name) for each in checkpoints for name in hidden}
        self.decoder_prefix = checkpoints[-1].decoder_prefix

    def names(self) -> list[str]:
        names = dict.fromkeys(name for each in self._checkpoints for name in each.names())
        return [name for name in names if name not in self._hidden]

    def stored_name(self, name: str) -> str | None:
        stored = self._holder(name).stored_name(name)
        return None if stored in self._hidden else stored

    def aliases(self, name: str) -> list[str]:
        return self._checkpoints[-1].aliases(name)

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return self._holder(name).describe(name)

    def expect(self, name: str, *shapes: tuple[int, ...]) -> torch.dtype:
        if not self.stored_name(name):
            raise CoreError(f"It has no tensor {name}. To change only some, pass partial=True.")
        holder = self._holder(name)
        try:
            return holder.expect(name, *shapes)
        except CoreError:
            found, wanted = list(holder.describe(name)[1]), list(shapes[0])
            raise CoreError(f"{name} has the shape {found}, and the model's is {wanted}.") from None

    def read_into(self, out: torch.Tensor, name: str, row: int = 0, column: int = 0) -> None:
        self._holder(name).read_into(out, name, row, column)

    def will_read(self, name: str, start: float, stop: float) -> None:
        self._holder(name).will_read(name, start, stop)

    def unexpected(self) -> list[str]:
        return [name for name in self.newest.unexpected() if name not in self._hidden]

    def close(self) -> None:
        for each in self._checkpoints:
            each.close()

    def _holder(self, name: str) -> Checkpoint:
        """The newest that has a tensor. A stack of experts hides older files' separate ones."""
        expert = _OF_ONE_EXPERT.fullmatch(name)
        for each in self._checkpoints:
            if name in each or (expert and f"{expert[1]}.down_proj" in each):
                return each
        return self._checkpoints[-1]


class ServedDtypes(WeightFormat):
    """Converts unquantised matrices to the dtypes that the served model has for them.

    A trainer's weights are often wider than the checkpoint that the engine started from.
    """

    def __init__(self, source: WeightFormat, served: Mapping[Part, Packing]) -> None:
        self.checkpoint, self.quantized = source.checkpoint, source.quantized
        self.granule, self._source = source.granule, source
        self._served = {part.module: each for part, each in served.items() if not each.scale}

    def plan(self, part: Part) -> Packing:
        packing = self._source.plan(part)
        return packing if packing.scale else self._served.get(part.module, packing)

    def column_order(self, part: Part) -> torch.Tensor | None:
        return self._source.column_order(part)

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if packing.scale:
            return self._source.read(part, packing, window)
        weight = self._source.read(part, self._source.plan(part), window)
        data = weight.data.to(getattr(torch, packing.element))
        return replace(weight, packing=packing, data=data)


def row_spans(checkpoint: Checkpoint, name: str) -> list[slice]:
    """Divide a tensor's rows into pieces that are small enough to read at once."""
    rows, *others = checkpoint.describe(name)[1] or (1,)
    step = max(1, _PIECE_ELEMENTS // max(1, math.prod(others)))
    return [slice(start, start + step) for start in range(0, rows, step)]


def check_values(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> None:
    """Refuse a tensor with a NaN, or with a value that `dtype` cannot hold."""
    stored, shape = checkpoint.describe(name)
    if not stored.is_floating_point or 0 in shape:
        return
    for rows in row_spans(checkpoint, name):
        values = checkpoint.read(name, rows)
        least, most = (values.float() if stored.itemsize == 1 else values).aminmax()
        if not torch.maximum(-least, most).item() <= torch.finfo(dtype).max:
            raise CoreError(f"{name} has a NaN, or a value beyond {dtype}. Training has diverged.")
