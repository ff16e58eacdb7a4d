"""What the parallelism flags mean for each rank."""

from dataclasses import dataclass, field
from typing import Self

from core.parallel.group import Group
from core.settings import EngineSettings


@dataclass(frozen=True)
class Place:
    """A rank's local rank, and the number of ranks on its host."""

    index: int = 0
    count: int = 1


ALONE = Place()
"""The place of the only rank on a host."""


@dataclass(frozen=True)
class Groups:
    """The process groups that one rank belongs to."""

    tensor: Group = field(default_factory=Group)
    """The tensor-parallel ranks, among which each layer is sharded. They see the same tokens."""
    stages: Group = field(default_factory=Group)
    """The pipeline-parallel ranks."""
    attention: Group = field(default_factory=Group)
    """With DP attention: ranks that each have requests of their own, and share the experts."""

    @property
    def experts(self) -> Group:
        return self.attention if self.attention.size > 1 else self.tensor

    @property
    def leads(self) -> bool:
        """Whether this rank is a leader, which has a scheduler."""
        return self.tensor.rank == self.stages.rank == 0


@dataclass(frozen=True)
class ParallelLayout:
    """How many ranks there are along each kind of parallelism.

    A replica is the ranks that hold one copy of the model, and so start and fail together. Its
    ranks are numbered stage after stage.
    """

    replicas: int
    tensor: int
    stages: int
    dp_ranks: int
    """The ranks of DP attention in a replica, each with its own scheduler; otherwise 1."""

    @classmethod
    def of(cls, settings: EngineSettings) -> Self:
        data, tensor = settings.data_parallel_size, settings.tensor_parallel_size
        if settings.enable_dp_attention:
            return cls(1, 1, 1, data * tensor)
        return cls(data, tensor, settings.pipeline_parallel_size, 1)

    @property
    def size(self) -> int:
        """The number of ranks in a replica."""
        return self.tensor * self.stages * self.dp_ranks

    @property
    def world(self) -> int:
        return self.replicas * self.size

    def groups(self, rank: int = 0) -> Groups:
        """The groups of a rank, not yet connected."""
        return Groups(
            Group(rank % self.tensor, self.tensor),
            Group(rank // self.tensor % self.stages, self.stages),
            Group(rank % self.dp_ranks, self.dp_ranks),
        )
