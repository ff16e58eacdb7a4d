"""Captures a step as a list of calls over fixed buffers.

Native kernels record themselves, and an unbroken run of them replays in one call. Every other
tensor operation is seen through torch's dispatcher and replays through torch, in its place.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from core.platforms import CaptureError, Capturer
from core_cpu.launch import recording
from core_cpu.library import native
from core_cpu.memory import BlockPool

T = TypeVar("T")
aten = torch.ops.aten


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _recompute(function: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    for fixed, new in zip(outputs, _tensors(function(*args, **kwargs)), strict=True):
        if new.data_ptr() != fixed.data_ptr():
            fixed.copy_(new)


class _Tape:
    """One capture: native programs and Python calls, in order."""

    def __init__(self, pool: BlockPool) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.held: list[Tensor] = []
        self.paused = True
        self._pool = pool

    def __call__(self) -> None:
        for call in self.calls:
            call()

    def resume(self) -> None:
        self._program = native().Program()
        self._program.start_recording()
        recording.pool, recording.held, self.paused = self._pool, self.held, False

    def pause(self) -> None:
        self._program.stop_recording()
        recording.pool, self.paused = None, True
        if len(self._program):
            self.calls.append(self._program)

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def add(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Replay `function` here, into the tensors that it has just returned."""
        with self.aside():
            # Aliases, since the step may yet reshape any of these tensors in place.
            args, kwargs, result = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
            self.calls.append(partial(_recompute, function, args, kwargs, _tensors(result)))


class _TorchOperations(TorchDispatchMode):
    def __init__(self, tape: _Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first capture spends seconds importing torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._tape.paused or torch.Tag.inplace_view in func.tags:
            return result
        if func is aten.lift_fresh.default:  # a literal, which the step may go on to change
            self._tape.add(Tensor.clone, (result.clone(),), {}, result)
            return result
        if func.is_view:
            return result
        if torch.Tag.data_dependent_output in func.tags:
            raise CaptureError("reads a tensor's value in Python")
        if torch.Tag.dynamic_output_shape in func.tags and not _has_fixed_shape(func, args, kwargs):
            raise CaptureError(f"calls {func.name()}, whose result's shape depends on values")
        self._tape.add(func, args, kwargs, result)
        return result


def _has_fixed_shape(func: Any, args: Any, kwargs: Any) -> bool:
    if func is aten.index.Tensor:
        return all(index.dtype not in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return kwargs.get("output_size") is not None


class _HostReads(TorchFunctionMode):
    """These reach a tensor's memory without passing the dispatcher."""

    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "__array__", "__dlpack__") and not self._tape.paused:
            raise CaptureError(f"reads a tensor's values in Python, by {name}()")
        return func(*args, **(kwargs or {}))


class CallListCapturer(Capturer):
    lazy = True
    captures_references = False  # tracing one would keep every one of its temporaries alive

    def __init__(self) -> None:
        self._pool = BlockPool()
        self._current = threading.local()

    def sizes(self, most: int) -> list[int]:
        """On a CPU a padded row costs as much as a real one, so the steps between are small."""
        sizes = [*range(1, 17), *range(18, 33, 2), *range(36, 65, 4), *range(72, 129, 8)]
        return [*(size for size in sizes if size < most), min(most, sizes[-1] + 8)]

    def capture(self, step: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        self._pool.reclaim()
        self._current.tape = tape = _Tape(self._pool)
        tape.resume()
        try:
            with _HostReads(tape), _TorchOperations(tape):
                return step(), tape
        finally:
            tape.pause()
            self._current.tape = None

    def split(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            tape: _Tape | None = getattr(self._current, "tape", None)
            if tape is None or tape.paused:
                return function(*args, **kwargs)
            with tape.aside():
                result = function(*args, **kwargs)
            tape.add(function, args, kwargs, result)
            return result

        return call
