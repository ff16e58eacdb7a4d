"""The interface that a platform plugin implements."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroupGloo

from core.errors import StartupError
from core.parallel import ALONE, Group, Place
from core.platforms.builds import Launch
from core.platforms.capture import Capturer
from core.platforms.releasable import ReleasableMemory
from core.platforms.stream import Stream
from core.settings import EngineSettings
from core.weights import Capabilities


@dataclass(frozen=True)
class Precision:
    """The dtypes in which a model computes and is stored, by their names in torch."""

    compute: str
    weights: str | None
    """None keeps each weight as it is stored."""
    cache: str
    operands: str | None = None
    """A projection whose weights have this dtype may round its input to it."""


@dataclass(frozen=True)
class Memory:
    """The size of a device's memory, and how much of it is free, in bytes."""

    total: int
    available: int


class Platform(ABC):
    """One device, and how to compute on it. Each process that uses the device builds an instance,
    including the process that runs kernel trials."""

    name: str
    device: torch.device
    target: str
    """The instruction set or chip that kernels are built for."""
    max_num_seqs: int
    """The default for the setting of the same name."""
    max_num_batched_tokens: int
    """The default for the setting of the same name."""
    macs_per_byte: float
    """Roughly, the multiply-adds that it does in the time that it reads a byte of weights."""
    launch_bytes = 0.0
    """Roughly, the bytes of weights that it could read in the time that a launch adds to a step."""
    quantization = Capabilities()
    compiles = False
    """Whether a kernel is compiled on its first use at a size. Steps of every size are then run
    before any request, and the cache is sized by the memory that they took."""
    times_rivals = False
    """Whether to time every kernel that passes its trial, and use the fastest for each size of
    step. Otherwise the highest priority wins."""
    tuned_provider: str | None = None
    """The provider of the kernels that `tune` varies."""
    tuning_seconds = 0.0
    """The default for the setting of the same name."""
    joins_shared_experts = False
    """Whether a mixture's shared expert should run as one more routed expert, to save launches."""
    trial_deadline = 180.0
    """The seconds after which a kernel's trial counts as hung."""

    def __init__(self, settings: EngineSettings, place: Place = ALONE) -> None:
        """`place.index` says which of this host's visible devices to use."""
        self.settings, self.place = settings, place

    @classmethod
    def stand_in(cls, settings: EngineSettings, target: str) -> "Platform":
        """Return a platform on torch's meta device that makes the same choices as `target`, which
        is one of the entry's `targets` or `devices`."""
        raise NotImplementedError

    @property
    def absent(self) -> bool:
        """Whether this is a `stand_in`, whose tensors have no values."""
        return self.device.type == "meta"

    def describe(self) -> str:
        return self.target

    def fingerprint(self) -> str:
        """Return a description of the device, driver and libraries, which keys cached verdicts."""
        return f"{self.name} {self.target} torch {torch.__version__}"

    @abstractmethod
    def precision(self, stored: str) -> Precision:
        """What `--dtype` means here, for a checkpoint whose config gives the dtype `stored`."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def default_cache_bytes(self, spare: int) -> int:
        """How much of the `spare` memory the KV cache takes when the user does not say."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate zeroed memory that lasts as long as the engine, such as the cache."""
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def releasable(self, tensors: Sequence[torch.Tensor]) -> ReleasableMemory | None:
        """For --enable-sleep-mode: return a handle on these tensors' memory, or None if this
        platform cannot release any. No step is captured yet, so it may move them, with `set_`."""
        return None

    @abstractmethod
    def stream(self) -> Stream: ...

    def capturer(self) -> Capturer | None:
        """None if steps cannot be captured here."""
        return None

    def peak_bytes(self, work: Callable[[], None]) -> int | None:
        """Do the work, and return the most memory that it took at once, if that is measurable."""
        work()
        return None

    def connect(self, store: Any, group: Group, address: str, timeout: float) -> Any:
        """A torch.distributed backend for the group's collectives, listening only at `address`."""
        options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [ProcessGroupGloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=timeout)
        return ProcessGroupGloo(store, group.rank, group.size, options)

    def time(self, call: Callable[[], object]) -> float:
        """The seconds that the device spends on a call."""
        call()
        return min(timeit.repeat(call, number=1, repeat=5))

    @abstractmethod
    def roofline(self, element: str) -> tuple[float, float]:
        """The bytes that it can read in a second, and its multiply-adds of such elements."""

    def tune(self, cost: Callable[[], float]) -> None:
        """Vary whatever is tunable in the kernels that `cost` runs, and keep the cheapest."""
        raise StartupError(f"The {self.name} platform has nothing to tune. Drop --tune.")

    def saved_tuning(self) -> str:
        """Return all that `tune` has kept, in this process or in another."""
        return ""

    def use_tuning(self, tuning: str) -> None:  # noqa: B027
        """Launch kernels by a result of `saved_tuning`, which may be another rank's."""

    def launches(self) -> AbstractContextManager[list[Launch]]:
        """On a `stand_in`, record the kernel launches that are made within the context."""
        return nullcontext([])

    def watch_stalls(self) -> AbstractContextManager[list[str]] | None:
        """For `core selftest`: list each compilation, capture and wait for the device that happens
        within the context. Returns None if this platform has none of them."""
        return None
