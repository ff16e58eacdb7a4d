"""`--load-format dummy`: noise that depends only on a tensor's name, and keeps activations
finite."""

import zlib

import torch

from core.ipc import heartbeat
from core.weights import Checkpoint, Packing, Part, Weight, WeightFormat, Window
from core.weights.noise import fill_normal, random_weight

_STD = 0.02


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


class DummyCheckpoint(Checkpoint):
    synthetic = True

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._shapes: dict[str, tuple[int, ...]] = {}

    def names(self) -> list[str]:
        return list(self._shapes)

    def stored_name(self, name: str) -> None:
        return None

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return self._dtype, self._shapes[name]

    def expect(self, name: str, *shapes: tuple[int, ...]) -> torch.dtype:
        self._shapes[name] = shapes[0]
        return self._dtype

    def read_into(self, out: torch.Tensor, name: str, row: int = 0, column: int = 0) -> None:
        if not out.numel():
            return
        fill_normal(out, _STD, _generator(name))
        if name.endswith(".weight"):  # a norm's gains; matrices come from DummyFormat
            out += 1


class DummyFormat(WeightFormat):
    """Plans as the real format does, and then makes the packed weights up."""

    def __init__(self, real: WeightFormat) -> None:
        self.checkpoint = real.checkpoint
        self._real = real
        self.granule = real.granule

    def plan(self, part: Part) -> Packing:
        return self._real.plan(part)

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        heartbeat.tick()
        if not all(window.shape):
            return Weight.empty(packing, *window.shape)
        return random_weight(packing, *window.shape, _STD, _generator(part.module))
