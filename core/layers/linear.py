"""The layers that hold a weight matrix."""

from collections.abc import Mapping

import torch
from torch import Tensor

from core import ops
from core.layers.layer import Context, Layer
from core.ops import Site
from core.weights import Matrix, Packing


class _MatrixLayer(Layer):
    matrix: Matrix
    packing: Packing
    site: Site

    def nbytes(self, context: Context) -> int:
        return self.packing.nbytes(self.matrix.outputs, self.matrix.inputs)

    def load(self, context: Context) -> None:
        weight = context.format.load(self.matrix, self.packing)
        self.weight = self.site.place(weight, context.platform.device)


class Embedding(_MatrixLayer):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.vocabulary, self.width = vocabulary, width

    def plan(self, context: Context, name: str) -> None:
        self.matrix = Matrix({name: self.vocabulary}, self.width)
        self.packing = context.format.plan(self.matrix)
        self.dtype = getattr(torch, context.dtype)
        spec = ops.EmbeddingSpec(context.dtype, self.vocabulary, self.width, self.packing)
        self.site = context.site(ops.embedding, spec)

    def forward(self, ids: Tensor) -> Tensor:
        return self.site.run(ids, self.weight, self.dtype)


class _Linear(_MatrixLayer):
    def __init__(
        self,
        inputs: int,
        outputs: int | Mapping[str, int],
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.has_bias, self.transposed = bias, transposed

    def locate(self, context: Context, name: str) -> Matrix:
        if isinstance(self.outputs, int):
            return Matrix({name: self.outputs}, self.inputs, self.transposed)
        parent = name[: name.rfind(".") + 1]
        parts = {parent + sibling: outputs for sibling, outputs in self.outputs.items()}
        return Matrix(parts, self.inputs, self.transposed)

    def plan(self, context: Context, name: str) -> None:
        self.matrix = matrix = self.locate(context, name)
        self.packing = context.format.plan(matrix)
        self.biases = {f"{part}.bias": n for part, n in matrix.parts.items() if self.has_bias}
        for bias, outputs in self.biases.items():
            context.checkpoint.expect(bias, (outputs,))
        spec = ops.LinearSpec(
            context.dtype, matrix.outputs, matrix.inputs, self.packing, self.has_bias
        )
        self.site = context.site(ops.linear, spec)

    def load(self, context: Context) -> None:
        super().load(context)
        self.bias = context.read_vector(self.biases) if self.biases else None

    def forward(self, x: Tensor) -> Tensor:
        return self.site.run(x, self.weight, self.bias)


class ColumnLinear(_Linear):
    """A projection whose outputs are independent, such as the first of an MLP.

    To fuse sibling modules of the checkpoint into one multiply, give `outputs` as their names with
    their widths.
    """


class RowLinear(_Linear):
    """A projection that sums over the outputs of a `ColumnLinear`, such as the last of an MLP."""


class QKVLinear(_Linear):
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


class LMHead(_Linear):
    """The projection onto the vocabulary. A tied one shares the embedding's memory if it can."""

    def __init__(
        self, inputs: int, vocabulary: int, *, tied_to: Embedding | None = None, bias: bool = False
    ) -> None:
        super().__init__(inputs, vocabulary, bias=bias)
        self._tied = [tied_to] if tied_to else []  # in a list, so it is not registered as a child

    def locate(self, context: Context, name: str) -> Matrix:
        if self._tied and f"{name}.weight" not in context.checkpoint:
            return self._tied[0].matrix
        return super().locate(context, name)

    def _twin(self) -> Embedding | None:
        """The embedding, if it holds the very bytes that this layer's kernel reads."""
        mine = (self.matrix, self.packing, self.site.repack)
        return next((e for e in self._tied if (e.matrix, e.packing, e.site.repack) == mine), None)

    def nbytes(self, context: Context) -> int:
        return 0 if self._twin() else super().nbytes(context)

    def load(self, context: Context) -> None:
        if (twin := self._twin()) and not self.has_bias:
            self.weight, self.bias = twin.weight, None
        else:
            super().load(context)
