"""Native replays of the simple torch operations that models and the sampler use between kernels.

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


def _select_rows(shape: torch.Size, x: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    if dim != 0 or not (x.dim() and x.is_contiguous() and _is_int_vector(indices)):
        return None
    out = empty(shape, x.dtype)
    launch("gather_rows", out, x, len(x), x[0].nbytes, indices, len(indices))
    return out


def _index_select(shape: torch.Size, x: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    result = _gather(shape, x, dim, indices) if x.dtype == torch.float32 else None
    return _select_rows(shape, x, dim, indices) if result is None else result


def _put(x: Tensor, indices: list[Tensor | None], values: Tensor) -> Tensor | None:
    """Writes sampled tokens to the request table, as `x[rows, columns] = values`."""
    table = x.dtype == torch.int32 and x.dim() == len(indices) == 2 and x.is_contiguous()
    values = torch.atleast_1d(values)  # torch passes a single value as a scalar
    vectors = [each for each in (*indices, values) if each is not None and _is_int_vector(each)]
    if not table or [each.shape for each in vectors] != [values.shape] * 3:
        return None
    launch("scatter", x, *x.shape, *indices, values, len(values))
    return x


def _is_int_vector(x: Tensor) -> bool:
    return x.dtype == torch.int32 and x.dim() == 1 and x.is_contiguous()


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
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.cat.default: _concatenate,
}


def run_natively(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Run a torch operation as a native kernel, which the current capture then records."""
    if function is aten.index_put_.default and len(args) == 3 and not kwargs:
        return _put(*args)
    if function not in _NATIVE or kwargs:
        return None
    result = function(*args)  # torch checks the arguments, and gives the shape and dtype
    supported = result.dtype == torch.float32 or function is aten.index_select.default
    if not (supported and result.is_contiguous() and result.numel()):
        return None
    return _NATIVE[function](result.shape, *args)
