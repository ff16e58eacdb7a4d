"""The attention of encoders."""

from torch import Tensor

from core import ops
from core.attention import Batch
from core.layers.layer import Context, Layer


class EncoderAttention(Layer):
    """Attention in which each token sees its whole prompt. It keeps no cache, so it is only for a
    model whose `ModelEntry` says that it is an encoder."""

    def __init__(
        self, heads: int, kv_heads: int, head_dim: int, *, scale: float | None = None
    ) -> None:
        super().__init__()
        self._heads, self._head_dim = (heads, kv_heads), head_dim
        self._scale = float(head_dim**-0.5 if scale is None else scale)

    def plan(self, context: Context, name: str) -> None:
        queries, keys = context.split_heads(*self._heads)
        spec = ops.EncoderAttentionSpec(context.dtype, queries.width, keys.width, self._head_dim)
        self._site = context.site(ops.encoder_attention, spec)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """Take each as [tokens, heads, head_dim], and return [tokens, heads * head_dim]."""
        return batch.outside_graph(self._attend, q, k, v).flatten(1)

    def _attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._site.run(q, k, v, batch.query_starts, self._scale)
