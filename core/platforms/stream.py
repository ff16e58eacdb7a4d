"""The interface of a device's queue of work."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]


class Pending(Protocol):
    """A handle on work that was submitted to a stream."""

    def result(self) -> Tensors:
        """Wait for the work to end, and return its tensors on the host."""


class Stream(ABC):
    """A device's queue of work, which runs in order while the host plans ahead."""

    @abstractmethod
    def submit(self, work: Callable[[], Tensors]) -> Pending:
        """Queue the tensor operations of `work`, without waiting for them."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Within `work`, put on the device an array that the caller will not change again."""

    def upload_into(self, tensor: torch.Tensor, array: np.ndarray) -> None:
        """Within `work`, copy an array into a tensor. The caller may then change the array."""
        tensor.copy_(self.upload(array.copy()))

    def side_stream(self) -> AbstractContextManager[None]:
        """For another thread: tensor operations within the context run beside the submitted work,
        in no order with it, and have ended when the context does."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...
