from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Group:
    """A process group: the ranks that take part in the same collectives."""

    rank: int = 0
    size: int = 1
    backend: Any = field(default=None, compare=False)
    """From `Platform.connect`. None for a rank alone, and in a model that is only planned."""
    store: Any = field(default=None, compare=False)
    """The ranks' torch.distributed store, for a kernel that has connections of its own to make."""

    @property
    def last(self) -> bool:
        return self.rank == self.size - 1
