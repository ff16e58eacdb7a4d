"""What every platform that computes on the host's processor has in common."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from functools import cached_property

import torch

from core.parallel import ALONE, Place
from core.platforms.platform import Memory, Platform, Precision
from core.platforms.releasable import ReleasableMemory
from core.platforms.resources import host_memory, usable_cores
from core.platforms.stream import Stream
from core.platforms.thread_stream import ThreadStream
from core.settings import EngineSettings

MAX_DEFAULT_CACHE = 4 << 30


class HostPlatform(Platform):
    """The base of the platforms that compute on the host's CPU and in its memory."""

    device = torch.device("cpu")
    macs_per_byte = 3.5
    max_num_seqs = 128
    max_num_batched_tokens = (
        512  # a longer step gains no speed, and stalls the requests that are decoding
    )

    def __init__(self, settings: EngineSettings, place: Place = ALONE) -> None:
        super().__init__(settings, place)
        self.cores = max(1, usable_cores() // place.count)
        # torch counts the machine's cores, not this container's.
        torch.set_num_threads(min(torch.get_num_threads(), self.cores))

    def precision(self, stored: str) -> Precision:
        dtype = self.settings.dtype
        if dtype == "auto":
            return Precision(compute="float32", weights=None, cache="float16")
        # 16-bit weights widen exactly, so fp32 has no need to store them wider.
        return Precision(dtype, weights=None if dtype == "float32" else dtype, cache=dtype)

    def memory(self) -> Memory:
        """Return this rank's share of the host's memory."""
        return Memory(*(amount // self.place.count for amount in host_memory()))

    def roofline(self, element: str) -> tuple[float, float]:
        return self._bandwidth, self._bandwidth * self.macs_per_byte

    @cached_property
    def _bandwidth(self) -> float:
        values = self.zeros((64 << 20,), torch.float32).fill_(1)
        return values.nbytes / self.time(values.sum)

    def default_cache_bytes(self, spare: int) -> int:
        """Take a quarter, and at most 4 GiB, since the rest of the machine needs memory too."""
        return min(spare // 4, MAX_DEFAULT_CACHE)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Anonymous memory from the OS, which becomes resident only as it is written."""
        memory = self.map_memory(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(*shape)

    @staticmethod
    def map_memory(size: int) -> mmap.mmap:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # not every OS has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def releasable(self, tensors: Sequence[torch.Tensor]) -> ReleasableMemory | None:
        return ReleasableMemory.on_host(tensors)

    def stream(self) -> Stream:
        return ThreadStream()
