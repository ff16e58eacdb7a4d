"""Captures a step as HIP or CUDA graphs, with a break for each call that cannot be captured."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from core.errors import summarize
from core.platforms import CaptureError, Capturer, Tracer, repeater

T = TypeVar("T")


class _Check(Tracer):
    """Finds what would break a capture during the eager run before it, where failing is safe."""

    def literal(self, tensor: Tensor) -> None:
        raise CaptureError("makes a tensor of Python values, which is a copy from the host")

    def aside(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self.paused = False


class _Recording:
    def __init__(self, runtime: Any, pool: Any) -> None:
        self.calls: list[Callable[[], None]] = []
        self._runtime, self._pool = runtime, pool
        self._graph: Any = None

    def __call__(self) -> None:
        for call in self.calls:
            call()

    def begin(self) -> None:
        graph = self._runtime.CUDAGraph()
        # Other threads, such as the collectives' watchdog, may go on using the device.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._graph = graph

    def end(self) -> None:
        """Capturing ran nothing, so the piece runs now, for the sake of whatever reads it next."""
        graph, self._graph = self._graph, None
        with warnings.catch_warnings(action="ignore"):  # of a piece that is empty
            graph.capture_end()
        graph.replay()
        self.calls.append(graph.replay)

    def abandon(self) -> None:
        if self._graph:
            with contextlib.suppress(RuntimeError):
                self._graph.capture_end()

    def aside(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.end()
        result = function(*args, **kwargs)
        self.calls.append(repeater(function, args, kwargs, result))
        self.begin()
        return result


class GraphCapturer(Capturer):
    def __init__(self, runtime: Any, device: torch.device) -> None:
        self._runtime, self._device = runtime, device
        self._stream = runtime.Stream(device)  # the default one cannot be captured
        self._pool = runtime.graph_pool_handle()
        self._results: dict[tuple[int, torch.dtype], Tensor] = {}
        self._current: _Check | _Recording | None = None

    def sizes(self, most: int) -> list[int]:
        """A padded row is nearly free while a step is bound by reading weights."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 64)]
        return [*(size for size in sizes if size < most), min(most, 1024)]

    def capture(self, step: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        runtime, recording = self._runtime, _Recording(self._runtime, self._pool)
        runtime.synchronize(self._device)
        try:
            with runtime.stream(self._stream):
                # Libraries make their handles and workspaces for this stream, which a capture bars.
                self._current = check = _Check()
                with check.watching():
                    self._shared(step())
                runtime.synchronize(self._device)
                runtime.empty_cache()  # which cannot be done during a capture that needs the room
                self._current = recording
                try:
                    recording.begin()
                    result = self._shared(step())
                    recording.end()
                except RuntimeError as error:
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    raise CaptureError(f"fails under capture with {summarize(error)}") from None
                finally:
                    recording.abandon()
        finally:
            self._current = None
            runtime.synchronize(self._device)
        return result, recording

    def split(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            current = self._current
            return current.aside(function, args, kwargs) if current else function(*args, **kwargs)

        return call

    def _shared(self, result: T) -> T:
        """Moved into buffers that every size shares. Logits kept for each would take gigabytes."""
        leaves, structure = tree_flatten(result)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                buffer = self._results.get((index, leaf.dtype))
                if buffer is None or len(buffer) < leaf.numel():
                    buffer = self._results[index, leaf.dtype] = leaf.new_empty(leaf.numel())
                leaves[index] = buffer[: leaf.numel()].view(leaf.shape).copy_(leaf)
        return tree_unflatten(leaves, structure)
