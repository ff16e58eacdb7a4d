from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from core.ops import Op, Site, Spec
from core.platforms import Platform, Precision
from core.weights import Checkpoint, Packing, Part, WeightFormat
from core.weights.matrix import Matrix, plan_matrices


@dataclass
class Context:
    """What layers are planned and loaded with."""

    platform: Platform
    precision: Precision
    checkpoint: Checkpoint
    format: WeightFormat
    max_model_len: int
    """An upper bound while planning, and final by the time of loading."""
    sites: dict[tuple[str, Spec], Site] = field(default_factory=dict)
    parts: dict[Part, Packing] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        return self.precision.compute

    def site(self, op: Op, spec: Spec) -> Site:
        """Declare a use of `op`. Uses with equal specs share a site, and so one trial."""
        return self.sites.setdefault((op.name, spec), Site(op, spec))

    def plan_matrices(self, parts: Sequence[Part]) -> list[Matrix]:
        """Check the parts, and fuse each run of them that is packed alike."""
        capabilities = self.platform.quantization
        matrices = plan_matrices(parts, self.format, self.precision.weights, capabilities)
        self.parts.update(item for matrix in matrices for item in matrix.parts)
        return matrices

    def read_tensor(
        self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A small tensor, on the device, in the compute dtype unless another is given."""
        tensor = torch.empty(tuple(shape), dtype=dtype or getattr(torch, self.dtype))
        self.checkpoint.read_into(tensor, name)
        return tensor.to(self.platform.device)


class Layer(nn.Module):
    def plan(self, context: Context, name: str) -> None:
        """Expect tensors and declare sites. `name` is this layer's path in the model."""

    def nbytes(self, context: Context) -> int:
        """The device memory that `load` will take, small vectors aside. Kernels are bound."""
        return 0

    def work(self, tokens: int) -> tuple[float, float]:
        """The bytes of weights that a step of so many tokens reads, and its multiply-adds."""
        return 0, 0

    def load(self, context: Context) -> None:
        """Read or compute the layer's tensors."""
