"""How kernels are defined and launched, so that their variants are few and known in advance."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_triton import device


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with parameters exempted from specialisation by their annotations.

    Triton compiles a new variant when an integer is 1 or a multiple of 16, or when a pointer's
    alignment changes. That is turned off for counts (`tl.int32`), index arrays (`tl.pi32_t`) and
    other narrow inputs (`tl.pointer_type`), which change from batch to batch. It stays on for
    strides (`tl.int64`) and data (`tl.tensor`), because 128-bit loads depend on it.
    """
    annotations = function.__annotations__.items()
    exempt = (tl.int32, tl.pi32_t, tl.pointer_type)
    varying = [name for name, kind in annotations if any(kind is each for each in exempt)]
    return triton.jit(function, do_not_specialize=varying)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    constants["enable_fp_fusion"] = True  # whose default differs between releases
    device.current.launch(kernel, grid, arguments, constants)


def register_limit(warps: int) -> dict[str, int]:
    """Launch options for a large kernel. Without the limit, ptxas may spill to raise occupancy."""
    return {} if device.current.gpu.amd else {"maxnreg": min(255, 2048 // warps)}


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int, least: int = 1) -> int:
    return max(1 << (n - 1).bit_length(), least)


def unit_stride(x: Tensor) -> Tensor:
    """x, copied unless its last dimension is contiguous. Kernels take the other strides."""
    return x if x.stride(-1) == 1 else x.contiguous()


def aligned_rows(x: Tensor) -> Tensor:
    """x as [tokens, width], copied if a slice has left its rows unaligned for 128-bit loads."""
    rows = x.flatten(1)
    aligned = rows.stride(0) % 16 == 0 and rows.storage_offset() * rows.itemsize % 16 == 0
    tight = rows.stride(0) == rows.shape[1] and not rows.storage_offset()  # a copy is no better
    if (aligned or tight) and rows.stride(1) == 1:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
