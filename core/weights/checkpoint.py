from abc import ABC, abstractmethod

import torch


class Checkpoint(ABC):
    """Named tensors. Layers first `expect` theirs, so that any fault shows before one is read."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def expect(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        """Return the tensor's dtype. Raises StartupError if it is missing or shaped otherwise."""

    @abstractmethod
    def read_into(self, out: torch.Tensor, name: str) -> None:
        """Copy the tensor into `out`, converting its dtype, a bounded piece at a time."""

    def unexpected(self) -> list[str]:
        """The tensors that no layer asked for."""
        return []
