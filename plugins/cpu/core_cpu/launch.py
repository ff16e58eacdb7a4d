"""Helpers for calling native kernels. Those see only addresses, so shapes are checked here."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core_cpu.library import native
from core_cpu.memory import ActivationPool

_SMALL = 1 << 14  # elements; below this malloc is quick and reuses its memory
_eager_pool = ActivationPool()


class _Recording(threading.local):
    """The state of the capture that is in progress on this thread, if there is one."""

    pool: ActivationPool | None = None
    """The pool that the captured step's activations come from, or None outside a capture."""
    keep_alive: list[Tensor]
    """The other tensors that recorded calls point at."""


recording = _Recording()


def launch(kernel: str, *arguments: Any) -> None:
    """Call a native kernel, passing each tensor as its address and None as null."""
    if pool := recording.pool:
        recording.keep_alive += [a for a in arguments if isinstance(a, Tensor) and not pool.owns(a)]
    values = [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments]
    getattr(native(), kernel)(*values)


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate a kernel's output."""
    count = math.prod(shape)
    if not count or (count < _SMALL and not recording.pool):
        return torch.empty(shape, dtype=dtype)
    return (recording.pool or _eager_pool).empty(shape, dtype)


def contiguous(x: Tensor, dtype: torch.dtype = torch.float32, width: int | None = None) -> Tensor:
    """`x`, contiguous and as `dtype`. A model may hand a kernel any tensor."""
    if width is not None and x.shape[-1] != width:
        raise ValueError(f"expected a last dimension of {width}, got the shape {list(x.shape)}")
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def as_rows(x: Tensor, width: int) -> Tensor:
    """`x` as fp32 [rows, width]. A slice of a fused projection keeps its row stride, uncopied."""
    if x.dim() == 2 and x.dtype == torch.float32 and (x.shape[1], x.stride(1)) == (width, 1):
        return x
    return contiguous(x, width=width).view(-1, width)


def as_heads(x: Tensor, shape: Sequence[int], strided_heads: bool = False) -> Tensor:
    """`x` as fp32 [tokens, heads, head_dim]. Gaps between tokens need no copy. Gaps between heads
    need none if the kernel takes `strided_heads`."""
    if x.shape != shape:
        raise ValueError(f"expected the shape {list(shape)}, got {list(x.shape)}")
    _, head_stride, last_stride = x.stride()
    usable = last_stride == 1 and (strided_heads or head_stride == shape[2])
    return x if usable and x.dtype == torch.float32 else contiguous(x)
