"""Runs steps on a GPU stream, with asynchronous copies to and from the host."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from core.platforms import Pending, Stream, Tensors


@dataclass(frozen=True)
class _Download:
    """A step's results, on their way to pinned host memory."""

    sources: Tensors
    """Held, so that the next step cannot reuse their memory while the copies still read it."""
    copies: Tensors
    done: Any

    def result(self) -> Tensors:
        self.done.synchronize()
        return self.copies


class GpuStream(Stream):
    """Queues steps on the GPU without blocking the host.

    Copies go through pinned memory, which torch's allocator does not reuse until the copy has run.
    Results are downloaded on a second stream, so that they do not delay the next step.
    """

    def __init__(self, runtime: Any, device: torch.device, activate: Callable[[], None]) -> None:
        self._runtime, self._device, self._activate = runtime, device, activate
        self._downloads = runtime.Stream(device)
        self._pinned = device.type != "cpu"

    def submit(self, work: Callable[[], Tensors]) -> Pending:
        runtime = self._runtime
        self._activate()
        with runtime.device(self._device):  # the current device is set per thread
            results = work()
            self._downloads.wait_stream(runtime.current_stream())
            with runtime.stream(self._downloads):
                copies = {
                    name: self._host(tensor).copy_(tensor, non_blocking=True)
                    for name, tensor in results.items()
                }
                (done := runtime.Event()).record()
        return _Download(results, copies, done)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        values = torch.from_numpy(array)
        return self._host(values).copy_(values).to(self._device, non_blocking=True)

    def close(self) -> None:
        self._runtime.synchronize(self._device)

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
