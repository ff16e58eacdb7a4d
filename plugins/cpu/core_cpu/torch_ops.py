"""Native replays of the simple torch operations that models use between kernels.

Only operations with one correctly rounded result are here, so a replay has the same bits as torch
gives in an eager step. Each function returns None for a call that it does not handle.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_cpu.launch import empty, launch

aten = torch.ops.aten


def _arithmetic(multiply: bool, shape: torch.Size, *operands: Any) -> Tensor | None:
    if len(shape) > 3:
        return None
    padded = (*[1] * (3 - len(shape)), *shape)
    arguments: list[Tensor | int] = []
    for operand in operands:
        x = operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=torch.float32)
        x = x.expand(padded)
        if x.dtype != torch.float32 or (x.stride(2) > 1 and padded[2] > 1):
            return None
        arguments += [x, *x.stride()]
    out = empty(shape)
    launch("add_or_multiply", out, *arguments, multiply, *padded)
    return out


def _gather(shape: torch.Size, x: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    along_rows = x.dim() in (1, 2) and dim % x.dim() == x.dim() - 1 and x.stride(-1) == 1
    integers = indices.dtype in (torch.int32, torch.int64)
    if not (along_rows and integers and indices.is_contiguous()):
        return None
    rows, out = torch.atleast_2d(x), empty(shape)
    chosen = (indices, indices.dtype == torch.int64, indices.numel())
    launch("gather", out, rows, rows.stride(0), *rows.shape, *chosen)
    return out


def _index(shape: torch.Size, x: Tensor, indices: list[Any]) -> Tensor | None:
    return _gather(shape, x, 0, indices[0]) if x.dim() == 1 else None


def _concatenate(shape: torch.Size, parts: list[Tensor], dim: int = 0) -> Tensor | None:
    """Joins the results of a fused projection whose parts have different packings."""
    plain = all(x.dtype == torch.float32 and x.dim() == 2 and x.is_contiguous() for x in parts)
    if not plain or dim % 2 == 0:
        return None
    out, one = empty(shape), torch.ones(1)
    for x, to in zip(parts, out.split([x.shape[1] for x in parts], dim=1), strict=True):
        for row, to_row in zip(x, to, strict=True):  # a copy, as a multiplication by 1
            launch("add_or_multiply", to_row, row, 0, 0, 1, one, 0, 0, 0, True, 1, 1, len(row))
    return out


_NATIVE: dict[Any, Callable[..., Tensor | None]] = {
    aten.add.Tensor: partial(_arithmetic, False),
    aten.mul.Tensor: partial(_arithmetic, True),
    aten.index_select.default: _gather,
    aten.index.Tensor: _index,
    aten.cat.default: _concatenate,
}


def run_natively(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Run a torch operation as a native kernel, which the current capture then records."""
    if function not in _NATIVE or kwargs:
        return None
    result = function(*args)  # torch checks the arguments, and gives the shape and dtype
    if result.dtype != torch.float32 or not result.is_contiguous() or not result.numel():
        return None
    return _NATIVE[function](result.shape, *args)
