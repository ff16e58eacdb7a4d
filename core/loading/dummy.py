"""`--load-format dummy`: random weights, seeded by tensor name, that keep activations finite."""

import zlib

import torch

from core.ipc import heartbeat
from core.loading.names import OtherNames, TensorNames
from core.weights import Checkpoint, Packing, Part, Weight, WeightFormat, Window
from core.weights.noise import fill_normal, random_weight

_STD = 0.02


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


class DummyCheckpoint(Checkpoint):
    """A checkpoint with no files, which makes up every tensor that is expected of it."""

    synthetic = True

    def __init__(
        self,
        dtype: torch.dtype,
        optional_prefix: str = "",
        wrapped: bool = False,
        other_names: OtherNames = (),
    ) -> None:
        self._names = TensorNames(optional_prefix, "", wrapped, other_names)
        self._dtype = dtype
        self._shapes: dict[str, tuple[int, ...]] = {}

    def names(self) -> list[str]:
        return list(self._shapes)

    def stored_name(self, name: str) -> None:
        return None

    def aliases(self, name: str) -> list[str]:
        return self._names.aliases(name)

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
    """A format that plans as the real one does, and returns random weights in its packing."""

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
