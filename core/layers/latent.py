"""The layers of multi-head latent attention (MLA), and of its sparse variant."""

import torch
from torch import Tensor

from core import ops
from core.attention import Batch, IndexSpec, LatentSpec, indexer, mla
from core.layers.caching import CachingLayer
from core.layers.layer import Context
from core.layers.lora import ExpansionLora, adapts
from core.layers.rotary import Rotary
from core.weights import Packing, Part, Weight


class LatentAttention(CachingLayer):
    """Attention over a cached latent and one rope key that all heads share.

    The sibling module `expansion` would turn a latent into each head's key and value. It is never
    run: its key half is applied to the queries instead, and its value half to the result. A
    backend that `absorbs` is given the whole matrix, and chooses how to apply it.
    """

    cache_shares = ()

    def __init__(
        self,
        heads: int,
        latent_dim: int,
        key_dim: int,
        value_dim: int,
        *,
        rotary: Rotary,
        scale: float,
        sparse: bool = False,
        expansion: str = "kv_b_proj",
    ) -> None:
        """`key_dim` is the part of a query and a key that does not rotate."""
        super().__init__()
        self.heads, self.latent_dim = heads, latent_dim
        self.key_dim, self.value_dim = key_dim, value_dim
        self.rotary, self.scale, self.sparse, self.expansion = rotary, scale, sparse, expansion

    def plan(self, context: Context, name: str) -> None:
        share = context.split_heads(self.heads, self.heads)[0]
        heads, latent, rope, dtype = share.width, self.latent_dim, self.rotary.width, context.dtype
        self.local_heads, each = heads, self.key_dim + self.value_dim
        module = f"{name.rpartition('.')[0]}.{self.expansion}"
        part = Part(module, self.heads * each, latent, row_share=share * each)
        (self.matrix,) = context.plan_matrices([part])
        # The key half is used transposed, which its block scales do not allow, so both halves are
        # held dequantised. With power-of-two scales, bf16 holds them exactly.
        self.packing = stored = self.matrix.packing
        if stored.scale:
            exact = "bfloat16" if stored.scale == "e8m0" else dtype
            self.packing = Packing(context.precision.weights or exact)
        self.absorb, self.expand = (
            context.site(ops.head_linear, ops.HeadLinearSpec(dtype, heads, *shape, self.packing))
            for shape in ((latent, self.key_dim), (self.value_dim, latent))
        )
        dims = (self.key_dim, self.value_dim)
        halves = (True, False) if adapts(context, module) else ()
        self._lora = [ExpansionLora(context, part, *dims, keys=keys) for keys in halves]
        self.rope = self.rotary.site(context, heads, 1, rope)
        cache = self.plan_cache(
            context, name, ("latent", 1, latent), ("rope", 1, rope), scaled_as="kk"
        )
        spec = LatentSpec(
            *(dtype, heads, latent, rope, self.scale, self.sparse, cache, self.rotary.interleaved),
            # Without these, no backend absorbs. It would apply one expansion to every token.
            key_dim=0 if self._lora else self.key_dim,
            value_dim=0 if self._lora else self.value_dim,
        )
        self.site = context.site(mla, spec)

    def nbytes(self, context: Context) -> int:
        return self.packing.nbytes(self.matrix.outputs, self.latent_dim)

    def work(self, tokens: int) -> tuple[float, float]:
        shape = (self.matrix.outputs, self.latent_dim)
        return self.packing.nbytes(*shape), tokens * shape[0] * shape[1]

    def load(self, context: Context) -> None:
        def stacked(matrices: Tensor, site: ops.Site) -> Weight:
            heads, outputs, inputs = matrices.shape
            data = matrices.clone(memory_format=torch.contiguous_format).flatten(0, 1)
            weight = Weight(self.packing, outputs, inputs, data, stack=heads)
            return site.place(weight, context.platform.device)

        super().load(context)
        dtype = getattr(torch, self.packing.element)
        whole = context.read_matrix(self.matrix).dequantize(slice(None), dtype)
        by_head = whole.unflatten(0, (self.local_heads, -1))
        if self.backend.absorbs:
            self.weight = by_head.to(context.platform.device, getattr(torch, context.dtype))
            return
        keys, values = by_head.split([self.key_dim, self.value_dim], 1)
        self.key_weight = stacked(keys.mT, self.absorb)
        self.value_weight = stacked(values, self.expand)

    def forward(
        self,
        q: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        batch: Batch,
        selected: Tensor | None = None,
    ) -> Tensor:
        """q is [tokens, heads * (key_dim + rope)]. Returns [tokens, heads * value_dim]."""
        rotary, widths = self.rotary, [self.key_dim, self.rotary.width]
        q, q_rope = q.view(len(q), self.local_heads, -1).split_with_sizes(widths, 2)
        k_rope, extras = k_rope[:, None], [self.weight] if self.backend.absorbs else []
        if self.backend.rotates:
            extras.append(rotary.table)
        else:
            rope = (batch.positions, rotary.table, rotary.interleaved)
            q_rope, k_rope = self.rope.run(q_rope, k_rope, *rope)
        inputs = (q_rope, latent, k_rope[:, 0], selected, *extras)
        if self.backend.absorbs:
            return self.site.run(batch, self.cache, q, *inputs).flatten(1)
        absorbed = self.absorb.run(q, self.key_weight)
        if self._lora:
            self._lora[0].add(absorbed, q)
        mixed = self.site.run(batch, self.cache, absorbed, *inputs)
        values = self.expand.run(mixed, self.value_weight)
        if self._lora:
            self._lora[1].add(values, mixed)
        return values.flatten(1)


class SparseIndex(CachingLayer):
    """The indexer of sparse attention. It caches a small key for each token, and uses those to pick
    the `top_k` positions that each query attends to."""

    cache_shares = ()

    def __init__(self, heads: int, head_dim: int, top_k: int, *, rotary: Rotary) -> None:
        super().__init__()
        self.heads, self.head_dim, self.top_k, self.rotary = heads, head_dim, top_k, rotary

    def plan(self, context: Context, name: str) -> None:
        self.rope = self.rotary.site(context, self.heads, 1, self.head_dim)
        cache = self.plan_cache(context, name, ("key", 1, self.head_dim))
        spec = IndexSpec(context.dtype, self.heads, self.head_dim, self.top_k, cache)
        self.site = context.site(indexer, spec)

    def forward(self, q: Tensor, k: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        rotary, q = self.rotary, q.view(len(q), self.heads, self.head_dim)
        q, k = self.rope.run(q, k[:, None], batch.positions, rotary.table, rotary.interleaved)
        return self.site.run(batch, self.cache, q, k[:, 0], weights, self.top_k)
