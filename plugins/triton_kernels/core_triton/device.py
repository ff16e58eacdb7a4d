"""The GPU that kernels are launched for. Each process drives one GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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


current: Device
"""Set by the platform."""
