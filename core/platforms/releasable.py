"""Memory that a sleeping engine gives back, while its tensors keep their addresses."""

import ctypes
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from core.errors import CoreError


class ReleasableMemory(ABC):
    """The memory of some tensors. Captured steps point into it, so its addresses never change."""

    @staticmethod
    def on_host(tensors: Sequence[torch.Tensor]) -> "ReleasableMemory":
        """Return the implementation for tensors in this process's own memory."""
        return _HostPages(tensors)

    @abstractmethod
    def release(self) -> None:
        """Give the memory back. Nothing may touch the tensors until `restore`."""

    @abstractmethod
    def restore(self) -> None:
        """Take memory again, filled with zeros. If there is too little, take none and raise
        CoreError."""


class _HostPages(ReleasableMemory):
    """Hands pages back to Linux, which maps zeroed ones at the next touch."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._madvise = ctypes.CDLL(None, use_errno=True).madvise
        self._madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def release(self) -> None:
        for storage in self._storages:
            start = storage.data_ptr()
            end = start + storage.nbytes()
            # The partial pages at each end may hold other data too, so they are only cleared.
            first = min(end, start + -start % mmap.PAGESIZE)
            last = max(first, end - end % mmap.PAGESIZE)
            ctypes.memset(start, 0, first - start)
            ctypes.memset(last, 0, end - last)
            if last > first and self._madvise(first, last - first, mmap.MADV_DONTNEED):
                raise CoreError(f"The OS refused to take memory back: errno {ctypes.get_errno()}.")

    def restore(self) -> None:
        """Pages come back as they are touched."""
