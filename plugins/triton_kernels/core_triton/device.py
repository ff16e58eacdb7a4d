"""The GPU that kernels are launched for. Each process drives one GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from core_triton.gpu import Gpu
from core_triton.tiles import Tiles

Launcher = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]
"""Takes a kernel, its grid, its arguments and its constants."""


@dataclass(frozen=True)
class Device:
    """What a kernel's host code needs: the GPU's facts, its tile sizes and a way to launch."""

    gpu: Gpu
    tiles: Tiles
    launch: Launcher
    memory: torch.device

    @cached_property
    def counters(self) -> torch.Tensor:
        """Zeros for `splits.is_last`. Work is split only when it has fewer programs than these."""
        return torch.zeros(2 * self.gpu.units, dtype=torch.int32, device=self.memory)


current: Device
"""Set by the platform."""
