"""Intercepts each tensor operation of a step, and refuses those that a replay could not repeat."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from core.platforms.capture import CaptureError

aten = torch.ops.aten


def tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in a nest of lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def repeater(function: Any, args: Any, kwargs: Any, result: Any) -> Callable[[], None]:
    """Return a callable that runs `function` again, and copies its results into `result`."""
    # Aliases, since the step may yet reshape any of these tensors in place.
    args, kwargs, result = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
    outputs = tensors(result)

    def repeat() -> None:
        for fixed, new in zip(outputs, tensors(function(*args, **kwargs)), strict=True):
            if new.data_ptr() != fixed.data_ptr():
                fixed.copy_(new)

    return repeat


class Tracer:
    """An observer of tensor operations, which raises `CaptureError` for any that a replay could
    not repeat. Subclasses record the others. Views do no work, and so never reach the methods."""

    paused = False

    def operation(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def literal(self, tensor: Tensor) -> None:
        """Called when the step makes a tensor from Python values."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _HostReads(self), _Operations(self):
            yield


class _Operations(TorchDispatchMode):
    """A dispatch mode that passes each operation to a tracer."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first capture spends seconds importing torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default and not self._tracer.paused:
            self._tracer.literal(args[0])
        if self._tracer.paused or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise CaptureError("reads a tensor's value in Python")
        if torch.Tag.dynamic_output_shape in func.tags and not _has_fixed_shape(func, args, kwargs):
            raise CaptureError(f"calls {func.name()}, whose result's shape depends on values")
        return self._tracer.operation(func, args, kwargs)


def _has_fixed_shape(func: Any, args: Any, kwargs: Any) -> bool:
    if func is aten.index.Tensor:
        return all(index.dtype not in (torch.bool, torch.uint8) for index in tensors(args[1]))
    return kwargs.get("output_size") is not None


class _HostReads(TorchFunctionMode):
    """A function mode that refuses the host reads which bypass the dispatcher, such as `tolist`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "__array__", "__dlpack__") and not self._tracer.paused:
            raise CaptureError(f"reads a tensor's values in Python, by {name}()")
        return func(*args, **(kwargs or {}))
