"""The layers with a row for each token. Ranks hold a run of the rows each."""

import torch
from torch import Tensor

from core import ops
from core.layers.layer import Context, Layer
from core.layers.linear import Linear
from core.parallel import Share
from core.weights import Part, Weight
from core.weights.formats import Role
from core.weights.matrix import Matrix


class Embedding(Layer):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.vocabulary, self.width = vocabulary, width
        self.head: list[LMHead] = []  # a list, so that a tied head is not registered as a child

    def locate(self, context: Context, name: str) -> Part:
        role: Role = "head" if any(head.is_tied(context) for head in self.head) else "embedding"
        rows = context.split(self.vocabulary)
        return Part(name, self.vocabulary, self.width, role, row_share=rows)

    def plan(self, context: Context, name: str) -> None:
        self.part, self.dtype = self.locate(context, name), getattr(torch, context.dtype)
        stages, drafting = context.groups.stages, context.platform.settings.speculative_config
        borrowed = self.part.role == "head" or (drafting and drafting.method == "mtp")
        self.held = not stages.rank or bool(stages.last and borrowed)
        if not self.held:
            return
        (self.matrix,) = context.plan_matrices([self.part])
        shape = (self.matrix.outputs, self.width)
        spec = ops.EmbeddingSpec(context.dtype, *shape, self.matrix.packing)
        self.site = context.site(ops.embedding, spec)
        self.sum = context.collective(ops.all_reduce, self.width)

    def nbytes(self, context: Context) -> int:
        return self.matrix.nbytes if self.held else 0

    def load(self, context: Context) -> None:
        if self.held:
            self.weight = self.site.place(context.read_matrix(self.matrix), context.platform.device)

    def forward(self, ids: Tensor) -> Tensor:
        if not self.held:  # a later stage, whose stack takes its input from the one before
            return ids.new_zeros(*ids.shape, self.width, dtype=self.dtype)
        if not self.sum:
            return self.site.run(ids, self.weight, self.dtype)
        ids = ids - self.part.rows.start
        own = (ids >= 0) & (ids < len(self.part.rows))
        return self.sum(self.site.run(ids * own, self.weight, self.dtype) * own[..., None])


class LMHead(Linear):
    """The projection onto the vocabulary. A tied one shares the embedding's memory if it can."""

    role: Role = "head"
    late = True

    def __init__(self, inputs: int, vocabulary: int, *, tied_to: Embedding | None = None) -> None:
        super().__init__(inputs, vocabulary)
        self.vocabulary = vocabulary
        self.embedding = [tied_to] if tied_to else []
        if tied_to:
            tied_to.head.append(self)

    def is_tied(self, context: Context) -> bool:
        """A checkpoint that has a head of its own outranks the config."""
        own = ("lm_head.weight", "lm_head.weight_packed")
        return bool(self.embedding) and not any(name in context.checkpoint for name in own)

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return [context.split(outputs)]

    def locate(self, context: Context, name: str) -> list[Part]:
        return [self.embedding[0].part] if self.is_tied(context) else super().locate(context, name)

    def plan(self, context: Context, name: str) -> None:
        self.matrices, self.sites, self.roundings = [], [], []
        if context.groups.stages.last:
            super().plan(context, name)
            self.gather = context.collective(ops.all_gather, self.matrices[0].outputs)

    def nbytes(self, context: Context) -> int:
        return 0 if not self.matrices or self._twin() else super().nbytes(context)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        logits = super().forward(x)
        if not self.gather:
            return logits
        return self.gather(logits).movedim(0, -2).flatten(-2)[..., : self.vocabulary].contiguous()

    def _twin(self) -> Embedding | None:
        """The embedding, if it holds the very bytes that this layer's kernel reads."""
        mine, held = (self.matrices[0], self.sites[0].layout), (e for e in self.embedding if e.held)
        return next((e for e in held if (e.matrix, e.site.layout) == mine), None)

    def _weight(self, context: Context, matrix: Matrix, site: ops.Site) -> Weight:
        twin = self._twin()
        return twin.weight if twin else super()._weight(context, matrix, site)
