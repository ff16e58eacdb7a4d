"""The projections of V4's attention that are fused or sharded in a way of their own."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from core import ops
from core.layers import Context, Layer, Linear, RowLinear
from core.parallel import Share
from core.weights import Packing, Part, Weight


class Queries(Linear):
    """The projection to attention's queries, sharded by heads, and to any of the indexer's, which
    every rank computes whole."""

    def __init__(self, inputs: int, heads: int, groups: int, head_dim: int, index: int) -> None:
        """`index` is the width of the indexer's queries, or 0."""
        indexer = {"indexer.wq_b": index} if index else {}
        super().__init__(inputs, {"wq_b": heads * head_dim} | indexer)
        self.heads, self.head_dim = (heads, groups), head_dim

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        if index:
            return super().rows(context, index, outputs)
        return [context.split_heads(*self.heads)[0] * self.head_dim]


class PoolingInputs(Linear):
    """One projection to all that a layer's compressors pool: their values and their logits, in the
    order that `Compressor` takes them, and then any weights for the indexer's heads."""

    role = "router"  # DeepSeek leaves these unquantised, and so does -q

    def __init__(self, hidden: int, widths: Mapping[str, int], sides: int, heads: int) -> None:
        """`widths` names the compressors. A token has `sides` times that many channels in each."""
        self.sections = [sides * sum(widths.values())] * 2 + [heads]
        super().__init__(hidden, sum(self.sections))
        self.widths, self.sides = widths, sides

    def locate(self, context: Context, name: str) -> list[Part]:
        parent, heads = name.rpartition(".")[0], self.sections[2]
        parts = [
            Part(
                *(
                    f"{parent}.{compressor}.{projection}",
                    self.sides * width,
                    self.inputs,
                    self.role,
                ),
                row_share=Share(side, side + 1, 1, 1) * width,
            )
            for projection in ("wkv", "wgate")
            for side in range(self.sides)
            for compressor, width in self.widths.items()
        ]
        weights = Part(f"{parent}.indexer.weights_proj", heads, self.inputs, self.role)
        return [*parts, weights] if heads else parts


class GroupedLinear(Layer):
    """A block-diagonal projection, in which each group of heads has a matrix of its own.

    With more ranks than groups, several ranks divide a group's heads. Each then returns a part of
    the group's result, and the all-reduce after the next projection sums those too.
    """

    def __init__(self, heads: int, groups: int, head_dim: int, outputs: int) -> None:
        """`outputs` counts those of one group."""
        super().__init__()
        self.heads, self.groups, self.head_dim, self.outputs = heads, groups, head_dim, outputs

    def plan(self, context: Context, name: str) -> None:
        heads, groups = context.split_heads(self.heads, self.groups)
        per_group, self.count, columns = self.heads // self.groups, groups.width, None
        if (own := heads.width // groups.width) < per_group:
            first = heads.start % per_group
            columns = Share(first, first + len(heads), own, own) * self.head_dim
        shape = (self.groups * self.outputs, per_group * self.head_dim)
        part = Part(name, *shape, row_share=groups * self.outputs, column_share=columns)
        (self.matrix,) = context.plan_matrices([part])
        self.packing = stored = structs.replace(self.matrix.packing, activations=None)
        # A GPU's batched multiply takes 16 bits, and DeepSeek's own code dequantises this too.
        stacks = not (stored.permuted or self.outputs % stored.block[0])
        if stored.scale and (context.platform.compiles or not stacks):
            self.packing = Packing(context.dtype)
        shape = (self.outputs, self.matrix.inputs)
        spec = ops.HeadLinearSpec(context.dtype, self.count, *shape, self.packing)
        self.site = context.site(ops.head_linear, spec)

    def nbytes(self, context: Context) -> int:
        return int(self.work(1)[0])

    def work(self, tokens: int) -> tuple[float, float]:
        shape = (self.matrix.outputs, self.matrix.inputs)
        return self.packing.nbytes(*shape), tokens * shape[0] * shape[1]

    def load(self, context: Context) -> None:
        weight = context.read_matrix(self.matrix)
        if self.packing.scale:
            weight = replace(weight, packing=self.packing)
        elif weight.packing.scale:
            values = weight.dequantize(slice(None), getattr(torch, self.packing.element))
            weight = Weight(self.packing, weight.outputs, weight.inputs, values)
        weight = replace(weight, outputs=self.outputs, stack=self.count)
        self.weight = self.site.place(weight, context.platform.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.site.run(x.view(len(x), self.count, -1), self.weight).flatten(1)


class GroupsOutput(RowLinear):
    """The projection after a `GroupedLinear`, whose inputs are sharded as the groups are."""

    def __init__(self, heads: int, groups: int, group_width: int, hidden: int) -> None:
        super().__init__(groups * group_width, hidden)
        self.heads, self.group_width = (heads, groups), group_width

    def columns(self, context: Context) -> Share:
        return context.split_heads(*self.heads)[1] * self.group_width
