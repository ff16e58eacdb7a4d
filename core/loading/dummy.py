import zlib

import torch

from core.weights import Checkpoint
from core.weights.noise import fill_normal


class DummyCheckpoint(Checkpoint):
    """Whatever is asked for, as noise that depends on the name and keeps activations finite."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False  # no optional tensors

    def expect(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        return self._dtype

    def read_into(self, out: torch.Tensor, name: str) -> None:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        fill_normal(out if out.is_contiguous() else out.T, 0.02, generator)
        if out.dim() == 1 and name.endswith(".weight"):  # a norm's gains
            out += 1
