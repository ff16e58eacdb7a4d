from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from core.platforms.capture import Capturer
from core.platforms.stream import Stream
from core.settings import EngineSettings
from core.weights import Capabilities


@dataclass(frozen=True)
class Precision:
    """Dtypes by their names in torch."""

    compute: str
    weights: str | None
    """None keeps each weight as it is stored."""
    cache: str


@dataclass(frozen=True)
class Memory:
    total: int
    available: int


class Platform(ABC):
    """One device. Built in each process that computes on it, trials included."""

    name: str
    device: torch.device
    target: str
    """The instruction set or chip that kernels are built for."""
    max_num_seqs: int
    max_num_batched_tokens: int
    """Defaults for the settings of the same names."""
    macs_per_byte: float
    """Roughly, the multiply-adds that it does in the time that it reads a byte of weights."""
    quantization = Capabilities()

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings

    def describe(self) -> str:
        return self.target

    def fingerprint(self) -> str:
        """Changes whenever a kernel's trial might end differently: device, driver, libraries."""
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
        """Memory that lasts as long as the engine, such as the cache."""
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    @abstractmethod
    def stream(self) -> Stream: ...

    def capturer(self) -> Capturer | None:
        """None if steps cannot be captured here."""
        return None
