"""The allocators for weights and for activations."""

import math
import mmap
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch

from core.platforms import HostPlatform

_CHUNK = 256 << 20
_ALIGNMENT = 64


class WeightArena:
    """A bump allocator that places weights on huge pages. A decode step reads every weight once,
    and with small pages it would spend much of that time on TLB misses."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A weak reference, so that a chunk is unmapped when its last weight is freed.
        self._chunk: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            chunk = self._chunk() if self._chunk else None
            if chunk is None or self._used + size > len(chunk):
                chunk = HostPlatform.map_memory(max(size, _CHUNK))
                self._chunk, self._used = weakref.ref(chunk), 0
            offset, self._used = self._used, self._used + size
        return torch.frombuffer(chunk, dtype=dtype, count=count, offset=offset)


weight_arena = WeightArena()


class ActivationPool:
    """A caching allocator for activations, which reuses a block once its last view is freed.

    A step thus cycles through a few blocks that stay in the processor's cache, and takes no page
    faults as it would from malloc.
    """

    def __init__(self) -> None:
        self._blocks: list[mmap.mmap] = []
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
        self._leases: dict[int, object] = {}
        self._addresses: set[int] = set()
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        size = max(mmap.PAGESIZE, 1 << (count * dtype.itemsize - 1).bit_length())
        with self._lock:
            free = self._free[size]
            if not free:
                self._blocks.append(HostPlatform.map_memory(size))
                free.append(self._blocks[-1])
            block = free.pop()

        def release(reference: object) -> None:
            del self._leases[id(reference)]
            free.append(block)

        lease = memoryview(block)  # the tensor's storage keeps this alive
        reference = weakref.ref(lease, release)
        self._leases[id(reference)] = reference
        tensor = torch.frombuffer(lease, dtype=dtype, count=count)
        self._addresses.add(tensor.data_ptr())
        return tensor.view(shape)

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def reclaim(self) -> None:
        """Count every block as free, even those still viewed. Captures share memory this way."""
        self._free = defaultdict(list)
        for block in self._blocks:
            self._free[len(block)].append(block)
