from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from core.errors import StartupError
from core.weights.checkpoint import Checkpoint
from core.weights.packing import Packing, Weight


@dataclass(frozen=True)
class Matrix:
    """Where a layer's weight lies in the checkpoint."""

    parts: Mapping[str, int]
    """Module names with their output counts. A fused layer stacks several."""
    inputs: int
    transposed: bool = False
    """Stored as [inputs, outputs], as GPT-2's are."""

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())


class WeightFormat(ABC):
    """Turns a checkpoint's tensors into packed weights. One instance serves a whole model."""

    def __init__(
        self, checkpoint: Checkpoint, config: Mapping[str, Any], dtype: str | None
    ) -> None:
        """`config` is the `quantization_config`; `dtype` is for weights that are not quantised."""
        self.checkpoint = checkpoint
        self.config = config
        self.dtype = dtype

    @abstractmethod
    def plan(self, matrix: Matrix) -> Packing:
        """Check the matrix's tensors without reading them, and say how it will be held."""

    @abstractmethod
    def load(self, matrix: Matrix, packing: Packing) -> Weight:
        """Read the matrix into host memory."""


class Unquantized(WeightFormat):
    def plan(self, matrix: Matrix) -> Packing:
        stored = []
        for part, outputs in matrix.parts.items():
            shape = (matrix.inputs, outputs) if matrix.transposed else (outputs, matrix.inputs)
            dtype = self.checkpoint.expect(f"{part}.weight", shape)
            if dtype not in (torch.float32, torch.float16, torch.bfloat16):
                raise StartupError(
                    f"{part}.weight is stored as {dtype}, but config.json has no "
                    "quantization_config that says how to read it. Use the checkpoint's own config."
                )
            stored.append(dtype)
        widest = str(reduce(torch.promote_types, stored)).removeprefix("torch.")
        return Packing(self.dtype or widest)

    def load(self, matrix: Matrix, packing: Packing) -> Weight:
        data = torch.empty(matrix.outputs, matrix.inputs, dtype=getattr(torch, packing.element))
        for part, rows in zip(matrix.parts, data.split([*matrix.parts.values()]), strict=True):
            self.checkpoint.read_into(rows.T if matrix.transposed else rows, f"{part}.weight")
        return Weight(packing, matrix.outputs, matrix.inputs, data)
