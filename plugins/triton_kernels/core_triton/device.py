"""The GPU that this process's kernels are launched for. A process drives one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from core_triton.gpu import Gpu
from core_triton.tiles import Tiles

Launcher = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]
"""Takes a kernel, its grid, its arguments and its constants."""


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    tiles: Tiles
    launch: Launcher


current: Device
"""Set by the platform."""
