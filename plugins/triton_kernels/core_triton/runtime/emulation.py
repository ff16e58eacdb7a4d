"""The part of `torch.cuda` that the platform uses, on the CPU, with Triton's interpreter.

The platform's own streams, graphs and memory accounting run on top of it unchanged.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from core.platforms import Tracer, host_memory, repeater, tensors


def _no_op(*_: object, **__: object) -> None:
    """Emulated work runs as it is queued, so there is nothing to order or wait for."""


def _interpret(kernel: Any, grid: tuple[int, ...], arguments: Any, constants: Any) -> None:
    from core_triton.runtime.interpreter import speed_up_interpreter  # it imports Triton

    speed_up_interpreter()
    with np.errstate(all="ignore"):  # a GPU overflows in silence
        kernel[grid](*arguments, **constants)


class _EmulatedGraph(Tracer):
    """A CUDA graph on the CPU. As with a real one, capturing changes no tensor, and a replay reuses
    the arguments and pointers recorded at capture, so stale buffers show up."""

    def __init__(self, emulator: "Emulator") -> None:
        self.calls: list[Callable[[], None]] = []
        self._emulator, self._stack = emulator, ExitStack()
        self._pool: list[Tensor] = []  # what it allocates stays valid for as long as it does

    def capture_begin(self, **_: object) -> None:
        self._emulator.capturing = self
        self._stack.enter_context(self.watching())

    def capture_end(self) -> None:
        self._emulator.capturing = None
        self._stack.close()

    def replay(self) -> None:
        for call in self.calls:
            call()

    def operation(self, function: Any, args: Any, kwargs: Any) -> Any:
        if "empty" in function.name():  # zeros, since an index may be read before it is written
            self._pool.append(function(*args, **kwargs).zero_())
            return self._pool[-1]
        inputs = tensors((args, kwargs)) if function._schema.is_mutable else []
        before = [tensor.clone() for tensor in inputs]
        result = function(*args, **kwargs)
        for tensor, values in zip(inputs, before, strict=True):
            if all(tensor.stride()):
                tensor.copy_(values)
        self.calls.append(repeater(function, args, kwargs, result))
        return result


class Emulator:
    """Stands in for the `torch.cuda` module, and launches kernels in Triton's interpreter."""

    synchronize = empty_cache = reset_peak_memory_stats = graph_pool_handle = staticmethod(_no_op)

    def __init__(self) -> None:
        self.capturing: _EmulatedGraph | None = None
        queue = SimpleNamespace(record=_no_op, synchronize=_no_op)
        self.Stream = self.Event = lambda *_: queue
        self.CUDAGraph = partial(_EmulatedGraph, self)

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: Any, constants: Any) -> None:
        with _disable_current_modes():
            if self.capturing:
                fixed = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
                self.capturing.calls.append(partial(_interpret, kernel, grid, fixed, constants))
            else:
                _interpret(kernel, grid, arguments, constants)

    def stream(self, _: object) -> AbstractContextManager[None]:
        return nullcontext()

    device = stream

    def mem_get_info(self, _: object) -> tuple[int, int]:
        total, free = host_memory()
        return free, total

    def get_device_properties(self, _: object) -> Any:
        return SimpleNamespace(total_memory=host_memory()[0])

    def memory_allocated(self, _: object) -> int:
        """torch keeps no allocation statistics for the CPU."""
        return 0

    max_memory_allocated = memory_reserved = memory_allocated
