"""Captures a step as HIP or CUDA graphs, split around each call that cannot be captured."""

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


class _CaptureCheck(Tracer):
    """Watches the eager run before a capture, and raises at whatever would break the capture."""

    def literal(self, tensor: Tensor) -> None:
        raise CaptureError("makes a tensor of Python values, which is a copy from the host")

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self.paused = False


class _PiecewiseGraph:
    """A captured step: a sequence of graphs, with the eager calls that run between them."""

    def __init__(self, runtime: Any, pool: Any, drain: Callable[[], None]) -> None:
        self.calls: list[Callable[[], None]] = []
        self._runtime, self._pool, self._drain = runtime, pool, drain
        self._graph: Any = None

    def __call__(self) -> None:
        for call in self.calls:
            call()

    def begin(self) -> None:
        self._drain()  # for every graph, since the call before it may have been a collective
        graph = self._runtime.CUDAGraph()
        # Other threads may go on using the device.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._graph = graph

    def end(self) -> None:
        """End this graph and replay it. A capture runs nothing, and what follows needs results."""
        graph, self._graph = self._graph, None
        with warnings.catch_warnings(action="ignore"):  # torch warns of an empty graph
            graph.capture_end()
        graph.replay()
        self.calls.append(graph.replay)

    def abort(self) -> None:
        if self._graph:
            with contextlib.suppress(RuntimeError):
                self._graph.capture_end()

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.end()
        result = function(*args, **kwargs)
        self.calls.append(repeater(function, args, kwargs, result))
        self.begin()
        return result


class GraphCapturer(Capturer):
    """Captures steps into graphs that share one memory pool and one set of output buffers."""

    def __init__(self, runtime: Any, device: torch.device, drain: Callable[[], None]) -> None:
        """`drain` waits until no other thread is polling for a collective."""
        self._runtime, self._device, self._drain = runtime, device, drain
        self._stream = runtime.Stream(device)  # the default stream cannot be captured
        self._pool = runtime.graph_pool_handle()
        self._results: dict[tuple[int, torch.dtype], Tensor] = {}
        self._current: _CaptureCheck | _PiecewiseGraph | None = None

    def sizes(self, most: int) -> list[int]:
        """The gaps can be wide, since padding is nearly free in a memory-bound step."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 64)]
        return [*(size for size in sizes if size < most), min(most, 1024)]

    def capture(self, step: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        runtime, recording = self._runtime, _PiecewiseGraph(self._runtime, self._pool, self._drain)
        runtime.synchronize(self._device)
        try:
            with runtime.stream(self._stream):
                # Run eagerly first: libraries cannot make handles or workspaces during a capture.
                self._current = check = _CaptureCheck()
                with check.watching():
                    self._copy_to_shared_buffers(step())
                runtime.synchronize(self._device)
                runtime.empty_cache()  # a capture cannot free cached memory for itself
                self._current = recording
                try:
                    recording.begin()
                    result = self._copy_to_shared_buffers(step())
                    recording.end()
                except RuntimeError as error:
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    raise CaptureError(f"fails under capture with {summarize(error)}") from None
                finally:
                    recording.abort()
        finally:
            self._current = None
            runtime.synchronize(self._device)
        return result, recording

    def split(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            current = self._current
            return (
                current.run_eagerly(function, args, kwargs)
                if current
                else function(*args, **kwargs)
            )

        return call

    def _copy_to_shared_buffers(self, result: T) -> T:
        """All batch sizes share these buffers, because logits for each would take gigabytes."""
        leaves, structure = tree_flatten(result)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                buffer = self._results.get((index, leaf.dtype))
                if buffer is None or len(buffer) < leaf.numel():
                    buffer = self._results[index, leaf.dtype] = leaf.new_empty(leaf.numel())
                leaves[index] = buffer[: leaf.numel()].view(leaf.shape).copy_(leaf)
        return tree_unflatten(leaves, structure)
