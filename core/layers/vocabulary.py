"""The layers with a row for each token. Each rank holds a range of the rows."""

from dataclasses import replace

import torch
from torch import Tensor

from core import ops
from core.layers.layer import Context, Layer
from core.layers.linear import Linear
from core.layers.lora import EmbeddingLora, adapts
from core.parallel import Share
from core.weights import Part, Weight
from core.weights.formats import Role
from core.weights.matrix import Matrix


class Embedding(Layer):
    """The table of token embeddings, sharded by rows."""

    _lora: EmbeddingLora | None = None

    def __init__(self, vocabulary: int, width: int, *, scale: float | None = None) -> None:
        """Embeddings are multiplied by `scale`, which is first rounded to the compute dtype."""
        super().__init__()
        self.vocabulary, self.width, self.scale = vocabulary, width, scale
        self.head: list[LMHead] = []  # a list, so that a tied head is not registered as a submodule

    def locate(self, context: Context, name: str) -> Part:
        role: Role = "head" if any(head.is_tied(context) for head in self.head) else "embedding"
        rows = context.split(self.vocabulary)
        return Part(name, self.vocabulary, self.width, role, row_share=rows)

    def plan(self, context: Context, name: str) -> None:
        self.part, self.dtype = self.locate(context, name), getattr(torch, context.dtype)
        stages, drafting = context.groups.stages, context.platform.settings.speculative_config
        needed_last = self.part.role == "head" or (drafting and drafting.method == "mtp")
        self.held = not stages.rank or bool(stages.last and needed_last)
        if not self.held:
            return
        (self.matrix,) = context.plan_matrices([self.part])
        shape = (self.matrix.outputs, self.width)
        spec = ops.EmbeddingSpec(context.dtype, *shape, self.matrix.packing)
        self.site = context.site(ops.embedding, spec)
        self._all_reduce = context.collective(ops.all_reduce, self.width)
        if adapts(context, name):
            self._lora = EmbeddingLora(context, self.part)
        if self.scale:
            scaling = ops.GateSpec(context.dtype, "identity", self.width, "tensor")
            self._scaling = context.site(ops.gated_mul, scaling)

    def nbytes(self, context: Context) -> int:
        return self.matrix.nbytes if self.held else 0

    def load(self, context: Context) -> None:
        device = context.platform.device
        if self.held:
            self.weight = self.site.place(context.read_matrix(self.matrix), device)
        if self.scale:
            self._factor = torch.full((1, 1), self.scale, dtype=self.dtype, device=device)

    def forward(self, ids: Tensor) -> Tensor:
        if not self.held:  # a later stage, whose stack takes its input from the one before
            return ids.new_zeros(*ids.shape, self.width, dtype=self.dtype)
        x = self._lora(self._look_up(ids), ids) if self._lora else self._look_up(ids)
        return self._scaling.run(x, self._factor, "identity") if self.scale else x

    def _look_up(self, ids: Tensor) -> Tensor:
        if not self._all_reduce:
            return self.site.run(ids, self.weight, self.dtype)
        ids = ids - self.part.rows.start
        own = (ids >= 0) & (ids < len(self.part.rows))
        return self._all_reduce(self.site.run(ids * own, self.weight, self.dtype) * own[..., None])


class LMHead(Linear):
    """The projection onto the vocabulary. A tied one shares the embedding's memory if it can."""

    role: Role = "head"
    late = True

    def __init__(
        self,
        inputs: int,
        vocabulary: int,
        *,
        tied_to: Embedding | None = None,
        soft_cap: float | None = None,
    ) -> None:
        """With `soft_cap`, the logits are soft_cap * tanh(logits / soft_cap), in fp32."""
        super().__init__(inputs, vocabulary)
        self.vocabulary, self.soft_cap = vocabulary, float(soft_cap or 0)
        self.embedding = [tied_to] if tied_to else []
        if tied_to:
            tied_to.head.append(self)

    def is_tied(self, context: Context) -> bool:
        """A head that the checkpoint stores is used even if the config ties it."""
        own = ("lm_head.weight", "lm_head.weight_packed", "lm_head.qweight")
        return bool(self.embedding) and not any(name in context.checkpoint for name in own)

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return [context.split(outputs)]

    def locate(self, context: Context, name: str) -> list[Part]:
        return [self.embedding[0].part] if self.is_tied(context) else super().locate(context, name)

    def plan(self, context: Context, name: str) -> None:
        self.matrices, self.sites, self._quantizers = [], [], []
        if context.groups.stages.last:
            super().plan(context, name)
            self._all_gather = context.collective(ops.all_gather, self.matrices[0].outputs)
            if self.soft_cap:
                spec = ops.SoftCapSpec(context.dtype, self.vocabulary)
                self._capping = context.site(ops.soft_cap, spec)

    def nbytes(self, context: Context) -> int:
        return 0 if not self.matrices or self._shared_embedding() else super().nbytes(context)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        logits = super().forward(x)
        if self._all_gather:
            padded = self._all_gather(logits).movedim(0, -2).flatten(-2)
            logits = padded[..., : self.vocabulary].contiguous()
        return self._capping.run(logits, self.soft_cap) if self.soft_cap else logits

    def _adapted_parts(self, parts: list[Part]) -> list[Part]:
        """A tied head has an update of its own, apart from the embedding's."""
        tied = any(parts[0] is embedding.part for embedding in self.embedding)
        return [replace(parts[0], module="lm_head")] if tied else parts

    def _shared_embedding(self) -> Embedding | None:
        """Return the embedding if it holds the same matrix in the same layout."""
        mine, held = (self.matrices[0], self.sites[0].layout), (e for e in self.embedding if e.held)
        return next((e for e in held if (e.matrix, e.site.layout) == mine), None)

    def _weight(self, context: Context, matrix: Matrix, site: ops.Site) -> Weight:
        shared = self._shared_embedding()
        return shared.weight if shared else super()._weight(context, matrix, site)
