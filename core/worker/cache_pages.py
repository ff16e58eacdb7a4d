"""Reads and writes whole pages of one rank's cache as bytes, beside the running steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.layers import CachingLayer
from core.platforms import Platform, Stream
from core.platforms.stream import Tensors


class CachePages:
    """One rank's cache, which a connector reads and writes as whole pages of bytes. A page's bytes
    are those of every tensor of every layer in its group, one after another, in the layout of their
    backends. A rank with no layer in a group has pages of 0 bytes there."""

    def __init__(
        self,
        layers: Mapping[str, tuple[int, CachingLayer]],
        groups: int,
        platform: Platform,
        stream: Stream,
    ) -> None:
        self.layers = layers
        """Each caching layer by its name in the model, with its group's number."""
        self.page_bytes = [0] * groups
        """The size of a page on this rank, by group."""
        for group, layer in layers.values():
            self.page_bytes[group] += layer.page_bytes
        self._device, self._stream = platform.device, stream
        self._on_host = platform.device.type == "cpu"

    def fence(self) -> Callable[[], object]:
        """Within `WorkerConnector.run`: return a function that waits for all earlier steps and
        reads. Until it returns, a page that was reserved for a load may still be in use."""
        return self._stream.submit(dict).result

    def read(self, group: int, pages: Sequence[int]) -> Callable[[], np.ndarray]:
        """Within `WorkerConnector.run`: copy pages aside, before the next step can change them.

        The function returned gives them on the host, as uint8 [pages, page_bytes]. Call it once,
        on another thread: it waits for the device.
        """
        staged: list[Tensor] = []

        def gather() -> Tensors:
            shape = (len(pages), self.page_bytes[group])
            staged.append(torch.empty(shape, dtype=torch.uint8, device=self._device))
            index = self._array(self._stream.upload(np.array(pages, np.int64)))
            rows = self._array(staged[0])
            for tensor, columns in self._tensors(group):
                rows[:, columns] = tensor[index]
            return {}

        gathered = self._stream.submit(gather)

        def download() -> np.ndarray:
            gathered.result()
            with self._stream.side_stream():
                return staged.pop().cpu().numpy()

        return download

    def write(self, group: int, pages: Sequence[int], data: np.ndarray) -> None:
        """Fill a load's pages with uint8 [pages, page_bytes], and wait until that is done.

        Call it on another thread, after a `fence`. Steps go on meanwhile.
        """
        with self._stream.side_stream():
            index = self._array(torch.tensor(pages, device=self._device))
            rows = self._array(torch.from_numpy(data).to(self._device))
            for tensor, columns in self._tensors(group):
                tensor[index] = rows[:, columns]

    def _tensors(self, group: int) -> list[tuple[Any, slice]]:
        """Each tensor of a group as bytes [pages, n], with its place in a page's bytes."""
        tensors, start = [], 0
        for own_group, layer in self.layers.values():
            for tensor in layer.cache.tensors.values() if own_group == group else ():
                flat = tensor.view(len(tensor), -1).view(torch.uint8)
                tensors.append((self._array(flat), slice(start, start := start + flat.shape[1])))
        return tensors

    def _array(self, tensor: Tensor) -> Any:
        """On a CPU NumPy copies, since torch would start threads that compete with the step's."""
        return tensor.numpy() if self._on_host else tensor
