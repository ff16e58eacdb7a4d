"""A worker thread that plays the part of a device's queue.

It does not use `concurrent.futures`, whose overhead for each step is as much as scheduling a small
step takes.
"""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np
import torch

from core.platforms.stream import Pending, Stream, Tensors


class _Future:
    """A submitted function, and later its result or exception."""

    def __init__(self, function: Callable[[], Tensors]) -> None:
        self._function = function
        self._outcome: Tensors | BaseException = {}
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            self._outcome = self._function()
        except BaseException as error:
            self._outcome = error
        self._unfinished.release()

    def result(self) -> Tensors:
        with self._unfinished:
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            return self._outcome


def _serve(queue: SimpleQueue[_Future | None]) -> None:
    while work := queue.get():
        work.run()
        del work  # or it would keep its engine alive while this thread waits


def _stop(queue: SimpleQueue[_Future | None], thread: threading.Thread) -> None:
    queue.put(None)
    if thread is not threading.current_thread():
        thread.join()


class ThreadStream(Stream):
    """A stream that runs its work on one thread. Kernels release the GIL, so the scheduler can
    run at the same time."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[_Future | None] = SimpleQueue()
        thread = threading.Thread(
            target=_serve, args=[self._queue], name="core-stream", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._queue, thread)

    def submit(self, work: Callable[[], Tensors]) -> Pending:
        if not self._stop.alive:
            raise RuntimeError("the stream is closed")
        self._queue.put(pending := _Future(work))
        return pending

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def upload_into(self, tensor: torch.Tensor, array: np.ndarray) -> None:
        tensor.numpy()[...] = array

    def close(self) -> None:
        self._stop()
