"""Runs steps on a GPU stream, with asynchronous copies to and from the host."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from core.platforms import Pending, Stream, Tensors


@dataclass(frozen=True)
class _Download:
    """A step's results, on their way to pinned host memory."""

    copies: Tensors
    done: Any

    def result(self) -> Tensors:
        self.done.synchronize()
        return self.copies


class GpuStream(Stream):
    """Queues steps on the GPU without blocking the host.

    Copies go through pinned memory, which torch's allocator does not reuse until the copy has run.
    Results are downloaded on the same stream, since the next step's graphs overwrite them.
    """

    def __init__(self, runtime: Any, device: torch.device, activate: Callable[[], None]) -> None:
        self._runtime, self._device, self._activate = runtime, device, activate
        self._pinned = device.type != "cpu"

    def submit(self, work: Callable[[], Tensors]) -> Pending:
        runtime = self._runtime
        self._activate()
        with runtime.device(self._device):  # the current device is set per thread
            copies = {
                name: self._host(tensor).copy_(tensor, non_blocking=True)
                for name, tensor in work().items()
            }
            (done := runtime.Event()).record()
        return _Download(copies, done)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return self._pin(array).to(self._device, non_blocking=True)

    def upload_into(self, tensor: torch.Tensor, array: np.ndarray) -> None:
        tensor.copy_(self._pin(array), non_blocking=True)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        with self._runtime.device(self._device), self._runtime.stream(self._side):
            yield
            self._side.synchronize()

    @cached_property
    def _side(self) -> Any:
        return self._runtime.Stream()

    def close(self) -> None:
        self._runtime.synchronize(self._device)

    def _pin(self, array: np.ndarray) -> torch.Tensor:
        values = torch.from_numpy(array)
        return self._host(values).copy_(values)

    def _host(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=self._pinned)


class ImmediateStream(Stream):
    """The stream of the meta device, where nothing runs and nothing is copied back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def submit(self, work: Callable[[], Tensors]) -> Pending:
        done: Future[Tensors] = Future()
        done.set_result(work())
        return done

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def close(self) -> None:
        """Nothing is in flight."""
