"""The interface through which layers and formats read a checkpoint's tensors."""

from abc import ABC, abstractmethod

import torch


class Checkpoint(ABC):
    """A set of named tensors. Layers `expect` theirs first, so errors show before any is read."""

    synthetic = False
    """True for dummy weights: it holds nothing, and makes up whatever is expected of it."""

    decoder_prefix = ""
    """In a multimodal checkpoint, what the stored names of the decoder's tensors begin with."""

    bytes_read = 0

    @abstractmethod
    def names(self) -> list[str]:
        """Every tensor, as the files name it."""

    @abstractmethod
    def stored_name(self, name: str) -> str | None:
        """What the files call the tensor, whose prefix may differ. None if it is absent."""

    def aliases(self, name: str) -> list[str]:
        """Every name that a quantization_config may use for a module, such as a wrapper's."""
        return [name]

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) is not None

    @abstractmethod
    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """The dtype and shape of a tensor that is there."""

    @abstractmethod
    def expect(self, name: str, *shapes: tuple[int, ...]) -> torch.dtype:
        """Return the tensor's dtype. Raises StartupError unless it has one of the shapes."""

    @abstractmethod
    def read_into(self, out: torch.Tensor, name: str, row: int = 0, column: int = 0) -> None:
        """Fill `out` from that row and column on, converting the dtype, a piece at a time."""

    def read(self, name: str, *spans: slice) -> torch.Tensor:
        """The tensor, or those rows and columns of it."""
        dtype, shape = self.describe(name)
        ranges = [range(size)[span] for size, span in zip(shape, spans, strict=False)]
        out = torch.empty((*map(len, ranges), *shape[len(ranges) :]), dtype=dtype)
        self.read_into(out, name, *(each.start for each in ranges))
        return out

    def will_read(self, name: str, start: float, stop: float) -> None:  # noqa: B027
        """Prefetch that fraction of a tensor, if it exists. Any thread may call this."""

    def unexpected(self) -> list[str]:
        """The tensors that no layer asked for."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release open files. A later read opens them again."""
