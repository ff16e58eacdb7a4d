from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch

from core.errors import StartupError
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

    @property
    def tensor(self) -> str:
        return self.slab[0] if self.slab else f"{self.module}.weight"


class WeightFormat(ABC):
    """Turns a checkpoint's tensors into weights. Core fuses them, and adapts them to the device."""

    checkpoint: Checkpoint
    quantized = False
    """Whether the checkpoint itself is."""

    @abstractmethod
    def plan(self, part: Part) -> Packing:
        """Check the part's tensors without reading them, and say how it is packed."""

    @abstractmethod
    def read(self, part: Part, packing: Packing) -> Weight:
        """Read the part into host memory."""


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

    def read(self, part: Part, packing: Packing) -> Weight:
        weight = Weight.empty(packing, part.outputs, part.inputs)
        out = weight.data.T if part.transposed else weight.data
        self.checkpoint.read_into(out, part.tensor, len(out) * part.slab[1] if part.slab else 0)
        return weight
