"""Captures a step as a list of calls over fixed buffers.

Native kernels record themselves, and an unbroken run of them replays in one call. Every other
tensor operation is seen through torch's dispatcher. The simplest are recorded as native kernels
too (see torch_ops.py), and the rest replay through torch, between the native runs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from core.platforms import Capturer, Tracer, repeater
from core_cpu.launch import recording
from core_cpu.library import native
from core_cpu.memory import ActivationPool
from core_cpu.torch_ops import run_natively

T = TypeVar("T")


class _CallList(Tracer):
    """One captured step: its native programs and Python calls, in order."""

    def __init__(self, pool: ActivationPool) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.keep_alive: list[Tensor] = []
        self.paused = True
        self._pool = pool

    def __call__(self) -> None:
        for call in self.calls:
            call()

    def resume(self) -> None:
        self._program = native().Program()
        self._program.start_recording()
        recording.pool, recording.keep_alive, self.paused = self._pool, self.keep_alive, False

    def pause(self) -> None:
        self._program.stop_recording()
        recording.pool, self.paused = None, True
        if len(self._program):
            self.calls.append(self._program)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def operation(self, function: Any, args: Any, kwargs: Any) -> Any:
        if (result := run_natively(function, args, kwargs)) is not None:
            return result
        with self.unrecorded():
            result = function(*args, **kwargs)
            self.calls.append(repeater(function, args, kwargs, result))
        return result

    def literal(self, tensor: Tensor) -> None:
        with self.unrecorded():  # the step may change it in place, so each replay restores it
            self.calls.append(repeater(Tensor.clone, (tensor.clone(),), {}, tensor))


class CallListCapturer(Capturer):
    """The CPU's counterpart of CUDA graphs. Its captures share one pool of activations."""

    lazy = True
    captures_references = False  # tracing one would keep every one of its temporaries alive

    def __init__(self) -> None:
        self._pool = ActivationPool()
        self._current = threading.local()

    def sizes(self, most: int) -> list[int]:
        """On a CPU a padded row costs as much as a real one, so the sizes are close together."""
        sizes = [*range(1, 17), *range(18, 33, 2), *range(36, 65, 4), *range(72, 129, 8)]
        return [*(size for size in sizes if size < most), min(most, sizes[-1] + 8)]

    def capture(self, step: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        self._pool.reclaim()
        self._current.call_list = call_list = _CallList(self._pool)
        call_list.resume()
        try:
            with call_list.watching():
                return step(), call_list
        finally:
            call_list.pause()
            self._current.call_list = None

    def split(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            call_list: _CallList | None = getattr(self._current, "call_list", None)
            if call_list is None or call_list.paused:
                return function(*args, **kwargs)
            return call_list.operation(function, args, kwargs)

        return call
