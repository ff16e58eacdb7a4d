"""The base class of layers, and the context in which they are planned and loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from core.layers.lora import LoraLayers
from core.layers.quantized_inputs import QuantizedInputs
from core.ops import CollectiveSpec, Op, Site, Spec, all_gather
from core.parallel import Group, Share, shares
from core.parallel.dp_step import DPStep
from core.parallel.layout import Groups
from core.platforms import Platform, Precision
from core.step.lookahead import decode_tokens
from core.weights import Checkpoint, Packing, Part, Weight, WeightFormat
from core.weights.matrix import Matrix, plan_matrices


@dataclass
class Context:
    """Everything that a layer needs to plan and load itself: the device, the checkpoint and the
    ranks. It also collects the sites and matrices that layers declare."""

    platform: Platform
    precision: Precision
    checkpoint: Checkpoint
    format: WeightFormat
    max_model_len: int
    """An upper bound while planning, and final by the time of loading."""
    groups: Groups
    sites: dict[tuple[str, Spec], Site] = field(default_factory=dict)
    parts: dict[Part, Packing] = field(default_factory=dict)
    quantized_inputs: QuantizedInputs = field(default_factory=QuantizedInputs)
    dp_step: DPStep = field(default_factory=DPStep)
    lora: LoraLayers = field(default_factory=LoraLayers)

    @property
    def dtype(self) -> str:
        return self.precision.compute

    @property
    def group(self) -> Group:
        """The tensor-parallel group, among whose ranks each layer is sharded."""
        return self.groups.tensor

    @property
    def max_tokens(self) -> int:
        """The most tokens in a step, including padding and drafts."""
        settings, speculation = self.platform.settings, self.platform.settings.speculative_config
        drafts = speculation.num_speculative_tokens if speculation else 0
        budget = settings.max_num_batched_tokens or self.platform.max_num_batched_tokens
        max_seqs = settings.max_num_seqs or self.platform.max_num_seqs
        return max(2, budget, max_seqs * decode_tokens(drafts))

    def site(self, op: Op, spec: Spec, unless: Site | None = None) -> Site:
        """Declare a use of `op`. It is not needed if `unless`, a fused op's site, gets a kernel.

        Uses with equal specs share a site, and so one trial.
        """
        site = self.sites.setdefault((op.name, spec), Site(op, spec))
        site.unless.add(unless)
        return site

    def collective(
        self, op: Op, width: int, group: Group | None = None, dtype: str | None = None
    ) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Return a function that runs `op` over the group on rows of that width, or None if the
        group has one rank. The defaults are the tensor-parallel group and the compute dtype."""
        among = group or self.group
        if among.size == 1:
            return None
        site = self.site(op, CollectiveSpec(dtype or self.dtype, width))
        return lambda x: site.run(x, among)

    def split(self, width: int) -> Share:
        """This rank's part of an MLP's width."""
        return shares.split(width, self.format.granule, self.group)

    def split_heads(self, heads: int, kv_heads: int) -> tuple[Share, Share]:
        return shares.split_heads(heads, kv_heads, self.group)

    def plan_matrices(
        self, parts: Sequence[Part], dtype: str | None = None, stack: int = 1
    ) -> list[Matrix]:
        """Check the parts, and fuse each run of them that is packed alike.

        If the platform converts unquantised weights, `dtype` replaces its choice. `stack` is the
        number of experts that the parts make up.
        """
        dtype = self.precision.weights and (dtype or self.precision.weights)
        matrices = plan_matrices(parts, self.format, dtype, self.platform.quantization, stack)
        self.parts.update(item for matrix in matrices for item in matrix.parts)
        return matrices

    def read_matrix(self, matrix: Matrix, stack: int = 1, group: Group | None = None) -> Weight:
        """Read a matrix into host memory. If the device is absent, it has no values."""
        if self.platform.absent:
            with self.platform.device:
                return Weight.empty(matrix.packing, matrix.outputs // stack, matrix.inputs, stack)
        return matrix.load(self.format, partial(self.widest, group or self.group), stack)

    def read_tensor(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        rows: Share | None = None,
    ) -> torch.Tensor:
        """Read a small tensor, or a share of its rows, onto the device. It has the compute dtype
        unless another is given."""
        shape = (rows.width, *shape[1:]) if rows else tuple(shape)
        tensor = torch.zeros(shape, dtype=dtype or getattr(torch, self.dtype))
        self.checkpoint.read_into(
            tensor[: len(rows)] if rows else tensor, name, rows.start if rows else 0
        )
        return tensor.to(self.platform.device)

    def widest(self, group: Group, peaks: torch.Tensor) -> torch.Tensor:
        """Return the elementwise maximum over the group's ranks. It is for use while loading."""
        return all_gather(peaks.to(self.platform.device), group).amax(0).cpu()


class Layer(nn.Module):
    """A module that declares its tensors and ops in `plan`, and reads the tensors in `load`."""

    late = False
    """Whether it depends on other layers, and so is planned and loaded after them."""

    def plan(self, context: Context, name: str) -> None:
        """Expect tensors and declare sites. `name` is this layer's path in the model."""

    def nbytes(self, context: Context) -> int:
        """The device memory that `load` will take, ignoring small vectors. Each site's kernel has
        been chosen, or presumed without a trial, when this is called."""
        return 0

    def work(self, tokens: int) -> tuple[float, float]:
        """The bytes of weights that a step of `tokens` tokens reads, and its multiply-adds."""
        return 0, 0

    def load(self, context: Context) -> None:
        """Read or compute the layer's tensors."""
