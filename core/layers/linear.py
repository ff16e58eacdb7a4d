"""The layers that hold a weight matrix."""

from collections.abc import Mapping

import torch
from torch import Tensor

from core import ops
from core.layers.layer import Context, Layer
from core.weights import Part, Weight
from core.weights.formats import Role
from core.weights.matrix import Matrix


class Embedding(Layer):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.vocabulary, self.width = vocabulary, width
        self.head: list[LMHead] = []  # a list, so that a tied head is not registered as a child

    def plan(self, context: Context, name: str) -> None:
        shared = any(head.is_tied(context) for head in self.head)
        self.part = Part(name, self.vocabulary, self.width, "head" if shared else "embedding")
        (self.matrix,) = context.plan_matrices([self.part])
        self.dtype = getattr(torch, context.dtype)
        spec = ops.EmbeddingSpec(context.dtype, self.vocabulary, self.width, self.matrix.packing)
        self.site = context.site(ops.embedding, spec)

    def nbytes(self, context: Context) -> int:
        return self.matrix.nbytes

    def load(self, context: Context) -> None:
        self.weight = self.site.place(self.matrix.load(context.format), context.platform.device)

    def forward(self, ids: Tensor) -> Tensor:
        return self.site.run(ids, self.weight, self.dtype)


class Linear(Layer):
    """A projection that every device holds whole, such as a low-rank one."""

    role: Role = "linear"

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

    def locate(self, context: Context, name: str) -> list[Part]:
        parent, _, own = name.rpartition(".")
        widths = {own: self.outputs} if isinstance(self.outputs, int) else self.outputs
        return [
            Part(
                f"{parent}.{sibling}".lstrip("."), outputs, self.inputs, self.role, self.transposed
            )
            for sibling, outputs in widths.items()
        ]

    def plan(self, context: Context, name: str) -> None:
        # More than one only where a checkpoint stores the parts of a fusion in different formats.
        self.matrices = context.plan_matrices(self.locate(context, name))
        self.sites = []
        for matrix in self.matrices:
            for bias, outputs in self._biases(matrix).items():
                context.checkpoint.expect(bias, (outputs,))
            shape = (matrix.outputs, matrix.inputs)
            spec = ops.LinearSpec(self.dtype(context), *shape, matrix.packing, self.has_bias)
            self.sites.append(context.site(ops.linear, spec))

    def nbytes(self, context: Context) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def work(self, tokens: int) -> tuple[float, float]:
        size = sum(matrix.outputs * matrix.inputs for matrix in self.matrices)
        return sum(matrix.nbytes for matrix in self.matrices), tokens * size

    def load(self, context: Context) -> None:
        self.pieces = [
            (
                site,
                self._weight(context, matrix, site),
                self._bias(context, matrix),
            )
            for site, matrix in zip(self.sites, self.matrices, strict=True)
        ]

    def forward(self, x: Tensor) -> Tensor:
        outputs = [site.run(x, weight, bias) for site, weight, bias in self.pieces]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def _weight(self, context: Context, matrix: Matrix, site: ops.Site) -> Weight:
        return site.place(matrix.load(context.format), context.platform.device)

    def _bias(self, context: Context, matrix: Matrix) -> Tensor | None:
        parts = [context.read_tensor(name, (n,)) for name, n in self._biases(matrix).items()]
        return torch.cat(parts) if parts else None

    def _biases(self, matrix: Matrix) -> dict[str, int]:
        return {f"{part.module}.bias": part.outputs for part, _ in matrix.parts if self.has_bias}


class ColumnLinear(Linear):
    """A projection whose outputs are independent, such as the first of an MLP."""


class RowLinear(Linear):
    """A projection that sums over the outputs of a `ColumnLinear`, such as the last of an MLP."""


class QKVLinear(Linear):
    """The fused query, key and value projection. Returns each as [tokens, heads, head_dim]."""

    def __init__(
        self,
        inputs: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        parts: tuple[str, str, str] | None = ("q_proj", "k_proj", "v_proj"),
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """`parts` names the three in the checkpoint; None if it stores them fused."""
        counts = [heads, kv_heads, kv_heads]
        widths = [count * head_dim for count in counts]
        outputs = dict(zip(parts, widths, strict=True)) if parts else sum(widths)
        super().__init__(inputs, outputs, bias=bias, transposed=transposed)
        self.counts, self.head_dim = counts, head_dim

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        fused = super().forward(x).view(len(x), -1, self.head_dim)
        return fused.split_with_sizes(self.counts, dim=1)


class LMHead(Linear):
    """The projection onto the vocabulary. A tied one shares the embedding's memory if it can."""

    role: Role = "head"

    def __init__(self, inputs: int, vocabulary: int, *, tied_to: Embedding | None = None) -> None:
        super().__init__(inputs, vocabulary)
        self.embedding = [tied_to] if tied_to else []
        if tied_to:
            tied_to.head.append(self)

    def is_tied(self, context: Context) -> bool:
        """A checkpoint that has a head of its own outranks the config."""
        own = ("lm_head.weight", "lm_head.weight_packed")
        return bool(self.embedding) and not any(name in context.checkpoint for name in own)

    def locate(self, context: Context, name: str) -> list[Part]:
        return [self.embedding[0].part] if self.is_tied(context) else super().locate(context, name)

    def nbytes(self, context: Context) -> int:
        return 0 if self._twin() else super().nbytes(context)

    def _twin(self) -> Embedding | None:
        """The embedding, if it holds the very bytes that this layer's kernel reads."""
        mine = (self.matrices[0], self.sites[0].repack)
        return next((e for e in self.embedding if (e.matrix, e.site.repack) == mine), None)

    def _weight(self, context: Context, matrix: Matrix, site: ops.Site) -> Weight:
        twin = self._twin()
        return twin.weight if twin else super()._weight(context, matrix, site)
