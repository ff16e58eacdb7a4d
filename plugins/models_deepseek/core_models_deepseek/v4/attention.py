"""V4's attention: a window of tokens, and in most layers a compressed cache of all the rest."""

from collections.abc import Sequence

from msgspec import structs
from torch import Tensor, nn

from core import ops
from core.attention import IndexSpec, indexer
from core.layers import (
    Batch,
    CachingLayer,
    CompressedAttention,
    Compressor,
    Context,
    Layer,
    Linear,
    ModelConfig,
    RMSNorm,
    Rotary,
)
from core_models_deepseek.v4.projections import GroupedLinear, GroupsOutput, PoolingInputs, Queries


class NormRope(Layer):
    """Norms and rotates a layer's queries and keys, in one op. The first input is sharded."""

    def __init__(
        self, inputs: Sequence[tuple[ops.Heads, str]], groups: int, rotary: Rotary, eps: float
    ) -> None:
        """Each input comes with the sibling module that has its norm's weight, if it has one."""
        super().__init__()
        self.inputs, self.groups, self.rotary, self.eps = inputs, groups, rotary, eps

    def plan(self, context: Context, name: str) -> None:
        queries, *others = (heads for heads, _ in self.inputs)
        own = context.split_heads(queries.count, self.groups)[0].width
        inputs = (structs.replace(queries, count=own), *others)
        self.spec = ops.NormRopeSpec(context.dtype, inputs, self.rotary.width, self.eps)
        self.site = context.site(ops.norm_rope, self.spec)
        self.tensors = [
            (f"{name.rpartition('.')[0]}.{norm}.weight", (heads.width,)) if norm else None
            for heads, norm in self.inputs
        ]
        for tensor, shape in filter(None, self.tensors):
            context.checkpoint.expect(tensor, shape)

    def load(self, context: Context) -> None:
        self.weights = [each and context.read_tensor(*each) for each in self.tensors]

    def forward(self, inputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        return self.site.run(inputs, self.weights, batch.positions, self.rotary.table, self.spec)


class EntryIndex(CachingLayer):
    """The indexer's cache, with a small key for each entry. It picks each query's `top_k` entries.

    Only the ranking of its scores matters, so their constant factors are left out.
    """

    cache_shares = ()

    def __init__(self, heads: int, head_dim: int, top_k: int, ratio: int) -> None:
        super().__init__()
        self.heads, self.head_dim, self.top_k, self.ratio = heads, head_dim, top_k, ratio

    def plan(self, context: Context, name: str) -> None:
        cache = self.plan_cache(context, name, ("key", 1, self.head_dim), ratio=self.ratio)
        spec = IndexSpec(context.dtype, self.heads, self.head_dim, self.top_k, cache)
        self.site = context.site(indexer, spec)

    def forward(self, q: Tensor, keys: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        return self.site.run(batch, self.cache, q, keys, weights, self.top_k)


class SelfAttention(nn.Module):
    """Attention with one vector a token, which is the key and the value of every head.

    With a `ratio`, every group of that many tokens is also pooled into an entry that outlasts the
    window. In a `sparse` layer the groups overlap, and an indexer chooses among the entries.
    """

    def __init__(self, config: ModelConfig, rotary: Rotary, ratio: int, sparse: bool) -> None:
        super().__init__()
        c, eps = config, float(config.rms_norm_eps)
        hidden, heads, groups, dim = c.hidden_size, c.num_attention_heads, c.o_groups, c.head_dim
        index_heads, index_dim = c.index_n_heads * sparse, c.index_head_dim
        self.q_rank, self.index_width, self.head_dim = c.q_lora_rank, index_heads * index_dim, dim
        self.a_proj = Linear(hidden, {"wq_a": self.q_rank, "wkv": dim})
        self.b_proj = Queries(self.q_rank, heads, groups, dim, self.index_width)
        self.q_norm = RMSNorm(self.q_rank, eps, feeds=self.b_proj)

        rotated = [(ops.Heads(heads, dim), ""), (ops.Heads(1, dim, weighted=True), "kv_norm")]
        self.pool = self.index = None
        if ratio:
            widths = {"compressor": dim} | ({"indexer.compressor": index_dim} if sparse else {})
            self.pool_proj = PoolingInputs(hidden, widths, 1 + sparse, index_heads)
            self.pool = Compressor(
                {f"{n}.ape": w for n, w in widths.items()}, ratio, overlap=sparse
            )
            # An entry is rotated by the position of its group's first token.
            for name, width in widths.items():
                rotated.append((ops.Heads(1, width, weighted=True, ratio=ratio), f"{name}.norm"))
        if sparse:
            self.index = EntryIndex(index_heads, index_dim, c.index_topk, ratio)
            rotated.append((ops.Heads(index_heads, index_dim, normed=False), ""))
        self.norm_rope = NormRope(rotated, groups, rotary, eps)

        self.attend = CompressedAttention(
            *(heads, groups, dim),
            rotary=rotary,
            window=c.sliding_window,
            sinks="attn_sink",
            ratio=ratio,
            top_k=c.index_topk * sparse,
        )
        self.wo_a = GroupedLinear(heads, groups, dim, c.o_lora_rank)
        self.wo_b = GroupsOutput(heads, groups, c.o_lora_rank, hidden)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q_low, kv = self.a_proj(x).split_with_sizes([self.q_rank, self.head_dim], dim=1)
        q, entries, selected = self.b_proj(self.q_norm(q_low)[0]), None, None
        if not self.pool:
            q, kv = self.norm_rope([q, kv], batch)
        else:
            values, logits, weights = self.pool_proj(x).split_with_sizes(self.pool_proj.sections, 1)
            pooled = self.pool(values, logits, batch)
            if not self.index:
                q, kv, entries = self.norm_rope([q, kv, pooled], batch)
            else:
                q, index_q = q.tensor_split([-self.index_width], dim=1)
                inputs = [q, kv, *pooled.tensor_split([self.head_dim], dim=1), index_q]
                q, kv, entries, keys, index_q = self.norm_rope(inputs, batch)
                selected = self.index(index_q, keys[:, 0], weights, batch)
            entries = entries[:, 0]
        return self.wo_b(self.wo_a(self.attend(q, kv[:, 0], batch, entries, selected)))
