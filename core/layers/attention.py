from torch import Tensor

from core.attention import AttentionSpec, Batch, attention
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.caching import CachingLayer
from core.layers.layer import Context
from core.layers.rotary import Rotary


class Attention(CachingLayer):
    """Rotates q and k if there is a `rotary`, caches k and v, and attends causally."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        rotary: Rotary | None = None,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise StartupError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly.")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.rotary, self.window = rotary, window
        self.scale = float(head_dim**-0.5 if scale is None else scale)

    def plan(self, context: Context, name: str) -> None:
        queries, keys = context.split_heads(self.heads, self.kv_heads)
        shape = (queries.width, keys.width, self.head_dim)
        rope = (self.rotary.width, self.rotary.interleaved) if self.rotary else (0, False)
        if self.rotary:
            self.rope = self.rotary.site(context, *shape)
        tensors = [(each, keys.width, self.head_dim) for each in "kv"]
        cache = self.plan_cache(context, name, *tensors, window=self.window, scaled_as="kv")
        spec = AttentionSpec(context.dtype, *shape, self.scale, cache, *rope)
        self.site = context.site(attention, spec)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """Takes each as [tokens, heads, head_dim], and returns [tokens, heads * head_dim]."""
        heartbeat.tick()  # a model need not have a `Stack` to show its progress
        if rotary := self.rotary:
            if self.backend.rotates:
                return self.site.run(batch, self.cache, q, k, v, rotary.table).flatten(1)
            q, k = self.rope.run(q, k, batch.positions, rotary.table, rotary.interleaved)
        return self.site.run(batch, self.cache, q, k, v).flatten(1)
