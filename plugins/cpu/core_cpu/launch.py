"""How kernels call native code, which sees only addresses and so checks nothing."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core_cpu.library import native
from core_cpu.memory import BlockPool

_SMALL = 1 << 14  # elements; below this malloc is quick and reuses its memory
_eager_pool = BlockPool()


class _Recording(threading.local):
    pool: BlockPool | None = None
    """While this thread captures a step, where its activations go."""
    held: list[Tensor]
    """What else the recorded calls point at, and so must stay alive."""


recording = _Recording()


def launch(kernel: str, *arguments: Any) -> None:
    if pool := recording.pool:
        recording.held += [a for a in arguments if isinstance(a, Tensor) and not pool.owns(a)]
    values = [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments]
    getattr(native(), kernel)(*values)


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    count = math.prod(shape)
    if not count or (count < _SMALL and not recording.pool):
        return torch.empty(shape, dtype=dtype)
    return (recording.pool or _eager_pool).empty(shape, dtype)


def dense(x: Tensor, dtype: torch.dtype = torch.float32, width: int | None = None) -> Tensor:
    """`x`, contiguous and as `dtype`. A model may hand a kernel any tensor."""
    if width is not None and x.shape[-1] != width:
        raise ValueError(f"expected a last dimension of {width}, got the shape {list(x.shape)}")
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def by_row(x: Tensor, width: int) -> Tensor:
    """`x` as [rows, width], which may keep gaps between rows as a fused slice does."""
    if x.dim() == 2 and x.dtype == torch.float32 and (x.shape[1], x.stride(1)) == (width, 1):
        return x
    return dense(x, width=width).view(-1, width)


def by_head(x: Tensor, shape: Sequence[int], spaced: bool = False) -> Tensor:
    """`x` [tokens, heads, head_dim], which may keep gaps between tokens as a fused slice does,
    and if `spaced` between heads too."""
    if x.shape != shape:
        raise ValueError(f"expected the shape {list(shape)}, got {list(x.shape)}")
    _, head, value = x.stride()
    usable = x.dtype == torch.float32 and value == 1 and (spaced or head == shape[2])
    return x if usable else dense(x)
