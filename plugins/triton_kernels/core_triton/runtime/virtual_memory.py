"""GPU memory that can be unmapped and mapped again at the same addresses, for sleep mode.

CUDA and HIP have the same virtual memory API, apart from the prefix of its names.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from core.errors import CoreError
from core.log import size
from core.platforms import ReleasableMemory

_CHUNK = 256 << 20  # mapped at a time, which bounds the extra memory while tensors move in
_ALIGNMENT = 512  # as torch aligns its own allocations
_PINNED = _ON_DEVICE = _RECOMMENDED = 1
_READ_WRITE = 3


class _Location(ctypes.Structure):
    """The driver's `MemLocation`."""

    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    """The driver's `MemAllocationProp`."""

    _fields_ = (
        *(("type", c_int), ("handle_types", c_int), ("location", _Location)),
        *(("win32_metadata", c_void_p), ("flags", c_uint64)),
    )


class _Access(ctypes.Structure):
    """The driver's `MemAccessDesc`."""

    _fields_ = (("location", _Location), ("flags", c_int))


class AddressRange:
    """Reserved addresses on one GPU, of which a prefix has memory mapped."""

    def __init__(self, library: str, prefix: str, index: int, nbytes: int) -> None:
        self._library, self._prefix = ctypes.CDLL(library), prefix
        location, granule, address = _Location(_ON_DEVICE, index), c_size_t(), c_uint64()
        self._properties = _Properties(type=_PINNED, location=location)
        self._access = _Access(location, _READ_WRITE)
        self._call(
            "GetAllocationGranularity", byref(granule), byref(self._properties), _RECOMMENDED
        )
        self.nbytes = nbytes + -nbytes % granule.value
        self._chunk = _CHUNK + -_CHUNK % granule.value
        self._call("AddressReserve", byref(address), self.nbytes, granule.value, 0, 0)
        self.address, self._mapped = address.value, 0

    def map(self, nbytes: int) -> None:
        """Put memory behind at least the first `nbytes`."""
        while self._mapped < nbytes:
            start, handle = self.address + self._mapped, c_uint64()
            length = min(self._chunk, self.nbytes - self._mapped)
            self._call("Create", byref(handle), length, byref(self._properties), 0)
            try:
                self._call("Map", start, length, 0, handle, 0)
                self._mapped += length
            finally:  # the mapping keeps the memory for as long as it lasts
                self._call("Release", handle)
            self._call("SetAccess", start, length, byref(self._access), 1)

    def unmap(self) -> None:
        while self._mapped:
            offset = (self._mapped - 1) // self._chunk * self._chunk
            self._call("Unmap", self.address + offset, self._mapped - offset)
            self._mapped = offset

    def free(self) -> None:
        self.unmap()
        self._call("AddressFree", self.address, self.nbytes)

    def _call(self, name: str, *arguments: Any) -> None:
        function = f"{self._prefix}Mem{name}"
        words = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        if status := getattr(self._library, function)(*words):
            raise CoreError(f"{function} failed with error {status}")


class VirtualMemory(ReleasableMemory):
    """Moves tensors out of torch's allocator, into an address range of their own."""

    def __init__(
        self, tensors: Sequence[Tensor], driver: tuple[str, str], runtime: Any, device: torch.device
    ) -> None:
        """`driver` is the library that has the API, and the prefix of its names."""
        self._runtime, self._device = runtime, device
        sharing: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        sizes = [group[0].untyped_storage().nbytes() for group in sharing.values()]
        starts = [0, *accumulate(each + -each % _ALIGNMENT for each in sizes)]
        runtime.synchronize(device)  # which also makes the device's context current
        self._range = AddressRange(*driver, device.index or 0, max(starts[-1], 1))
        weakref.finalize(self, self._range.free).atexit = False
        for group, start, nbytes in zip(sharing.values(), starts, sizes, strict=False):
            runtime.empty_cache()  # of the tensors that have moved
            self._range.map(start + nbytes)
            storage = self._storage(start, nbytes)
            storage.copy_(group[0].untyped_storage())
            for tensor in group:
                tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        self._range.map(self._range.nbytes)

    def release(self) -> None:
        self._runtime.synchronize(self._device)
        self._range.unmap()
        self._runtime.empty_cache()

    def restore(self) -> None:
        self._runtime.synchronize(self._device)
        self._runtime.empty_cache()  # a trainer in this process may have left memory there
        try:
            self._range.map(self._range.nbytes)
        except CoreError as error:
            self._range.unmap()
            raise CoreError(
                f"Cannot take back {size(self._range.nbytes)} of the GPU's memory: {error}. Free "
                "what the trainer holds, and wake up again."
            ) from None
        self._storage(0, self._range.nbytes).fill_(0)  # type: ignore[attr-defined]

    def _storage(self, start: int, nbytes: int) -> torch.UntypedStorage:
        address = self._range.address + start
        return torch._C._construct_storage_from_data_pointer(address, self._device, nbytes)  # type: ignore[return-value]
