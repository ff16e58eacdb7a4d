"""How kernels are defined and launched, so that their variants are few and known in advance."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from core_triton import device


def kernel(function: Callable[..., None]) -> Any:
    """Triton compiles anew when an integer is 1 or a multiple of 16, or a pointer's alignment
    changes. Counts (`tl.int32`) and indices (`tl.pi32_t`) change with every batch, so they are
    exempt. Strides (`tl.int64`) are not: wide loads depend on them."""
    annotations = function.__annotations__.items()
    varying = [name for name, kind in annotations if kind is tl.int32 or kind is tl.pi32_t]
    return triton.jit(function, do_not_specialize=varying)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    constants["enable_fp_fusion"] = True  # whose default differs between releases
    device.current.launch(kernel, grid, arguments, constants)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int, least: int = 1) -> int:
    return max(1 << (n - 1).bit_length(), least)


def packed(x: Tensor) -> Tensor:
    """With its last dimension contiguous. Kernels take strides for the others."""
    return x if x.stride(-1) == 1 else x.contiguous()
