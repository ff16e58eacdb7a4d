"""Projections. Each class states how it is sharded among ranks."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from core import ops
from core.layers.input_quantizer import InputQuantizer
from core.layers.layer import Context, Layer
from core.layers.lora import LinearLora, adapts
from core.parallel.shares import Share, whole
from core.weights import Part, Quantized, Weight
from core.weights.formats import Role
from core.weights.matrix import Matrix


class Linear(Layer):
    """A projection that every device holds whole, such as a low-rank one."""

    role: Role = "linear"
    _lora: LinearLora | None = None

    def __init__(
        self,
        inputs: int,
        outputs: int | Mapping[str, int],
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """To fuse sibling modules of the checkpoint into one multiply, give `outputs` as their
        names with their widths."""
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.has_bias, self.transposed = bias, transposed

    def dtype(self, context: Context) -> str:
        return context.dtype

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        """What this rank holds of the outputs of the `index`-th module."""
        return [whole(outputs)]

    def columns(self, context: Context) -> Share:
        return whole(self.inputs)

    def locate(self, context: Context, name: str) -> list[Part]:
        parent, _, own = name.rpartition(".")
        widths = {own: self.outputs} if isinstance(self.outputs, int) else self.outputs
        columns = self.columns(context)
        like = Part("", 0, self.inputs, self.role, transposed=self.transposed, column_share=columns)
        return [
            replace(like, module=f"{parent}.{sibling}".lstrip("."), outputs=outputs, row_share=rows)
            for index, (sibling, outputs) in enumerate(widths.items())
            for rows in self.rows(context, index, outputs)
        ]

    def plan(self, context: Context, name: str) -> None:
        # More than one only where a checkpoint stores the parts of a fusion in different formats.
        dtype = self.dtype(context)
        wider = None if dtype == context.dtype else dtype
        self.matrices = context.plan_matrices(parts := self.locate(context, name), wider)
        parts = self._adapted_parts(parts)
        if adapts(context, name, *(part.module for part in parts)):
            self._lora = LinearLora(context, parts, dtype)
        self._quantizers = [InputQuantizer.of(matrix, context) for matrix in self.matrices]
        self.input_quantizer = self._quantizers[0]
        self.sites: list[ops.Site] = []
        for matrix in self.matrices:
            for part, _ in matrix.parts if self.has_bias else ():
                context.checkpoint.expect(f"{part.module}.bias", (part.outputs,))
            shape = (matrix.outputs, matrix.inputs)
            narrow = matrix.packing.element == context.precision.operands
            int8 = context.platform.quantization.rounds_input(matrix.packing)
            rounded = (narrow or int8) and self.role != "router"
            spec = ops.LinearSpec(dtype, *shape, matrix.packing, self.has_bias, rounded)
            self.sites.append(context.site(ops.linear, spec))

    def nbytes(self, context: Context) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def work(self, tokens: int) -> tuple[float, float]:
        size = sum(matrix.outputs * matrix.inputs for matrix in self.matrices)
        return sum(matrix.nbytes for matrix in self.matrices), tokens * size

    def load(self, context: Context) -> None:
        self.pieces = []
        for site, matrix, quantizer in zip(
            self.sites, self.matrices, self._quantizers, strict=True
        ):
            weight = self._weight(context, matrix, site)
            bias = self._bias(context, matrix) if self.has_bias else None
            self.pieces.append((site, weight, bias, quantizer))
            if quantizer:
                quantizer.scale = weight.input_scale

    def forward(self, x: Tensor | Quantized) -> Tensor:
        outputs = []
        for site, weight, bias, quantizer in self.pieces:
            if quantizer and isinstance(x, Tensor):
                outputs.append(site.run(quantizer(x), weight, bias).view(*x.shape[:-1], -1))
            else:
                outputs.append(site.run(x, weight, bias))
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return self._lora(out, x) if self._lora else out

    def _adapted_parts(self, parts: list[Part]) -> list[Part]:
        """The parts, under the names that an adapter has for them."""
        return parts

    def _weight(self, context: Context, matrix: Matrix, site: ops.Site) -> Weight:
        return site.place(context.read_matrix(matrix), context.platform.device)

    def _bias(self, context: Context, matrix: Matrix) -> Tensor:
        parts, dtype = (part for part, _ in matrix.parts), getattr(torch, self.dtype(context))
        return torch.cat(
            [context.read_tensor(f"{p.module}.bias", (p.outputs,), dtype, p.rows) for p in parts]
        )


class ColumnLinear(Linear):
    """The first projection of an MLP. Each rank has some of its outputs."""

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return [context.split(outputs)]

    def locate(self, context: Context, name: str) -> list[Part]:
        """A checkpoint may also store gate and up as the halves of one tensor, under this name."""
        parts, fused = super().locate(context, name), f"{name}.weight"
        if len(parts) != 2 or isinstance(self.outputs, int) or fused not in context.checkpoint:
            return parts
        return [replace(p, slab=(fused, 0, 1), section=(i, 2)) for i, p in enumerate(parts)]


class RowLinear(Linear):
    """The last projection of an MLP. Each rank has some of its inputs, and their results are
    summed."""

    sums = True
    """A subclass sets this to False if its results are never to be summed over ranks."""

    def columns(self, context: Context) -> Share:
        return context.split(self.inputs)

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        width = sum(matrix.outputs for matrix in self.matrices)
        self._all_reduce = context.collective(ops.all_reduce, width) if self.sums else None
        self._ends_in_sum = bool(self._all_reduce)

    def forward(self, x: Tensor | Quantized) -> Tensor:
        out = super().forward(x)
        return self._all_reduce(out) if self._all_reduce else out

    def partial(self, x: Tensor | Quantized) -> Tensor:
        """Return this rank's part of the result, for a caller that sums over ranks itself."""
        return super().forward(x)

    def _bias(self, context: Context, matrix: Matrix) -> Tensor:
        return super()._bias(context, matrix) * (context.group.rank == 0)


class QKVLinear(Linear):
    """The fused query, key and value projection, sharded by heads. Returns each as [tokens, heads,
    head_dim]."""

    def __init__(
        self,
        inputs: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        parts: tuple[str, str, str] | tuple[str, str] | tuple[str] | None = (
            "q_proj",
            "k_proj",
            "v_proj",
        ),
        gated: bool = False,
        **options: Any,
    ) -> None:
        """`parts` names the projections in the checkpoint, or is None if it stores the three
        fused. With only one or two names, there is only q, or q and k.

        If `gated`, each head's query rows are followed by as many for an output gate, which is
        returned last, as [tokens, heads * head_dim].
        """
        counts = (heads * (1 + gated), kv_heads, kv_heads)[: len(parts) if parts else 3]
        self.widths = [count * head_dim for count in counts]
        outputs = dict(zip(parts, self.widths, strict=True)) if parts else sum(self.widths)
        super().__init__(inputs, outputs, **options)
        self.heads, self.head_dim, self.gated = (heads, kv_heads), head_dim, gated

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        queries, keys = context.split_heads(*self.heads)
        self.counts = [queries.width] * (1 + self.gated) + [keys.width] * (len(self.widths) - 1)
        heads = [self._queries_then_gates(queries) if self.gated else [queries], [keys], [keys]]
        if not isinstance(self.outputs, int):  # q, k and v are separate tensors
            return [share * self.head_dim for share in heads[index]]
        if context.group.size == 1 and not self.gated:  # one fused tensor, not sharded
            return [whole(outputs)]
        # One fused tensor: each shard is offset by the start of its section.
        starts = zip(heads, [0, *accumulate(self.widths)], strict=False)
        return [share * self.head_dim + start for shares, start in starts for share in shares]

    @staticmethod
    def _queries_then_gates(queries: Share) -> list[Share]:
        """Pick the alternating query and gate heads apart, so that each lies contiguous."""
        padding = [Share(0, 0, 1, 1)] * (queries.width - len(queries))
        shares = []
        for first in (2 * queries.start, 2 * queries.start + 1):
            shares += [Share(at, at + 1, 1, 1) for at in range(first, 2 * queries.stop, 2)]
            shares += padding
        return shares

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        fused = super().forward(x).view(len(x), -1, self.head_dim)
        split = fused.split_with_sizes(self.counts, dim=1)
        return (split[0], *split[2:], split[1].flatten(1)) if self.gated else split


class QueryLinear(Linear):
    """A projection to the queries of `LatentAttention`, sharded by heads."""

    def __init__(self, inputs: int, heads: int, head_dim: int, **options: Any) -> None:
        super().__init__(inputs, heads * head_dim, **options)
        self.heads, self.head_dim = heads, head_dim

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return [context.split_heads(self.heads, self.heads)[0] * self.head_dim]


class OutputLinear(RowLinear):
    """The projection after attention, whose inputs are sharded as the heads are."""

    def __init__(
        self, heads: int, kv_heads: int, head_dim: int, outputs: int, **options: Any
    ) -> None:
        super().__init__(heads * head_dim, outputs, **options)
        self.heads, self.head_dim = (heads, kv_heads), head_dim

    def columns(self, context: Context) -> Share:
        return context.split_heads(*self.heads)[0] * self.head_dim
