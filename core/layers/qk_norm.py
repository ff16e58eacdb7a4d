"""The norm of queries and keys that spans all heads."""

import torch
from torch import Tensor

from core import ops
from core.layers.layer import Context, Layer


class QKNorm(Layer):
    """An RMS norm over all of a token's query heads at once, and another over its key heads.

    Their weights are those of the sibling modules `q_norm` and `k_norm`. Under tensor parallelism,
    ranks exchange only each token's two sums of squares.
    """

    def __init__(self, heads: int, kv_heads: int, head_dim: int, eps: float) -> None:
        super().__init__()
        self.heads, self.head_dim, self.eps = (heads, kv_heads), head_dim, eps

    def plan(self, context: Context, name: str) -> None:
        parent, shares = name.rpartition(".")[0], context.split_heads(*self.heads)
        self._tensors = [
            (f"{parent}.{each}_norm.weight", (heads * self.head_dim,), share * self.head_dim)
            for each, heads, share in zip("qk", self.heads, shares, strict=True)
        ]
        for tensor, shape, _ in self._tensors:
            context.checkpoint.expect(tensor, shape)
        (_, (queries,), own_queries), (_, (keys,), own_keys) = self._tensors
        copies = max(1, context.group.size // self.heads[1])  # of each KV head, among the ranks
        widths = (own_queries.width, own_keys.width)
        self.spec = ops.QKNormSpec(context.dtype, widths, (queries, keys * copies))
        self._square_sums = context.site(ops.square_sums, self.spec)
        self._all_reduce = context.collective(ops.all_reduce, 2, dtype="float32")
        self._norm = context.site(ops.qk_norm, self.spec)

    def load(self, context: Context) -> None:
        self.weights = torch.cat(
            [context.read_tensor(name, shape, rows=share) for name, shape, share in self._tensors]
        )

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns both as [tokens, heads, head_dim]."""
        rows = q.flatten(1), k.flatten(1)
        sums = self._square_sums.run(*rows)
        if self._all_reduce:
            sums = self._all_reduce(sums)
        normed_q, normed_k = self._norm.run(*rows, sums, self.weights, self.eps, self.spec)
        return normed_q.view(q.shape), normed_k.view(k.shape)
