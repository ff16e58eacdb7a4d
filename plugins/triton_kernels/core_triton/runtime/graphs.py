"""Captures a step as HIP or CUDA graphs, split around each call that cannot be captured."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from core.errors import summarize
from core.platforms import CaptureError, Capturer, Tracer, repeater, tensors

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
        self._unwritten: list[tuple[Tensor, Tensor]] = []  # to copy once this graph has ended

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
        while self._unwritten:
            Tensor.copy_(*self._unwritten.pop())
        graph.replay()
        self.calls.append(graph.replay)

    def abort(self) -> None:
        if self._graph:
            with contextlib.suppress(RuntimeError):
                self._graph.capture_end()

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function between two graphs, now and in every replay.

        Its inputs and results all lie in the graphs' pool, and the replay only borrows them. If it
        owned them, every layer of every size would keep its own, which comes to gigabytes.
        """
        self.end()
        result = function(*args, **kwargs)
        inputs = {_address(each) for each in tensors((args, kwargs))}
        self.begin()

        def move_to_pool(tensor: Tensor) -> Tensor:
            if _address(tensor) in inputs:
                return tensor
            self._unwritten.append((torch.empty_like(tensor), tensor))
            return self._unwritten[-1][0]

        result = tree_map_only(Tensor, move_to_pool, result)
        with _disable_current_modes():
            borrowed = tree_map_only(Tensor, _borrow, (args, kwargs, result))
            self.calls.append(repeater(function, *borrowed))
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _borrow(tensor: Tensor) -> Tensor:
    """An alias that does not keep the memory allocated."""
    size = tensor.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(_address(tensor), tensor.device, size)
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class GraphCapturer(Capturer):
    """Captures steps into graphs that share one memory pool and one set of output buffers."""

    whole_steps = True

    def __init__(self, runtime: Any, device: torch.device, drain: Callable[[], None]) -> None:
        """`drain` waits until no other thread is polling for a collective."""
        # Beyond 512 tokens a step keeps a GPU busy for longer than Python takes to launch it. The
        # interpreter takes seconds for each size, so an emulator has only the first few.
        self.max_tokens = 32 if device.type == "cpu" else 512
        self._runtime, self._device, self._drain = runtime, device, drain
        self._stream = runtime.Stream(device)  # the default stream cannot be captured
        self._pool = runtime.graph_pool_handle()
        self._results: dict[tuple[int, torch.dtype], Tensor] = {}
        self._current: _CaptureCheck | _PiecewiseGraph | None = None

    def sizes(self, most: int) -> list[int]:
        """The gaps can be wide, since padding is nearly free in a memory-bound step."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 64)]
        return [*(size for size in sizes if size < most), min(most, 1024)]

    def token_sizes(self, most: int) -> list[int]:
        sizes, most = [16, 32, 48, 64, 96, *range(128, 512, 64)], min(most, self.max_tokens)
        return [*(size for size in sizes if size < most), most]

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
            if not (current := self._current):
                return function(*args, **kwargs)
            self._current = None  # whatever it calls is outside the capture already
            try:
                return current.run_eagerly(function, args, kwargs)
            finally:
                self._current = current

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
