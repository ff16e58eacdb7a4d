"""MiniMax M3: block-sparse attention, and experts with gpt-oss's activation.

Attributes have the names of the published checkpoint. transformers saves a text-only model under
others, and with gate and up projections fused, and that is read too.
"""

from torch import Tensor, nn

from core.errors import UnsupportedModelError
from core.layers import (
    Batch,
    Block,
    BlockIndex,
    Context,
    Experts,
    GatedMLP,
    Linear,
    ModelConfig,
    RMSNorm,
    Rotary,
    Router,
    StackedLayout,
)
from core.ops import Swiglu
from core.parallel import Share
from core_models_common.llama import Llama, SelfAttention, head_dim
from core_models_common.minimax_m2 import OTHER_NAMES, require_settings


def norm(c: ModelConfig, width: int, feeds: nn.Module | None = None) -> RMSNorm:
    """Every norm multiplies by 1 + weight."""
    return RMSNorm(width, c.rms_norm_eps, offset=1.0, feeds=feeds)


def head_norms(c: ModelConfig) -> tuple[RMSNorm, RMSNorm]:
    return norm(c, head_dim(c)), norm(c, head_dim(c))


def swiglu(c: ModelConfig) -> Swiglu:
    return Swiglu(c.swiglu_limit, c.swiglu_alpha, offset=1.0)


class IndexLinear(Linear):
    """The projection to the indexer's queries, sharded as the KV heads are, and to its one key."""

    def __init__(self, hidden: int, heads: int, width: int) -> None:
        super().__init__(hidden, {"index_q_proj": heads * width, "index_k_proj": width})
        self.heads, self.width = heads, width

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        if index:
            return super().rows(context, index, outputs)
        return [context.split_heads(self.heads, self.heads)[1] * self.width]


class SparseAttention(SelfAttention):
    """Grouped-query attention in which each KV head reads the blocks that its index head picks."""

    ends_with = "o_proj"

    def __init__(self, c: ModelConfig, rotary: Rotary) -> None:
        heads, width = c.index_n_heads, c.index_head_dim
        if heads != c.num_key_value_heads or width < rotary.width:
            raise UnsupportedModelError(
                f"MiniMax M3 needs an index head for each of its {c.num_key_value_heads} KV heads, "
                f"at least {rotary.width} wide, and the config has {heads} of {width}. Use the "
                "checkpoint's own config.json."
            )
        blocks = (c.index_block_size, c.index_topk_blocks)
        super().__init__(c, rotary, head_norms=head_norms(c), blocks=blocks)
        self.index_proj = IndexLinear(c.hidden_size, heads, width)
        self.index_q_norm, self.index_k_norm = norm(c, width), norm(c, width)
        self.index = BlockIndex(
            heads, width, blocks, rotary=rotary, local_blocks=c.index_local_blocks
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.head_norms
        both = self.index_proj(x).view(len(x), -1, self.index_proj.width)
        index_q, index_k = self.index_q_norm(both[:, :-1])[0], self.index_k_norm(both[:, -1:])[0]
        selected = self.index(index_q, index_k, batch)
        q, k, v = self.qkv_proj(x)
        return self.o_proj(self.attn(*self.head_norms(q, k), v, batch, selected))


def dense_mlp(c: ModelConfig, width: int) -> GatedMLP:
    return GatedMLP(c.hidden_size, width, "silu", swiglu=swiglu(c))


class MoE(nn.Module):
    """Routed experts, plus a shared expert that every token passes through."""

    ends_with = "experts"

    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        hidden, count, top_k = c.hidden_size, c.num_local_experts, c.num_experts_per_tok
        self.gate = Router(
            hidden,
            count,
            top_k,
            scoring="sigmoid",
            bias=True,
            norm=1,
            scale=c.routed_scaling_factor,
        )
        self.shared_experts = dense_mlp(c, c.shared_intermediate_size)
        self.experts = Experts(
            *(hidden, c.intermediate_size, count, top_k),
            parts=("w1", "w3", "w2"),
            shared=self.shared_experts,
            swiglu=swiglu(c),
            stacked=StackedLayout(),
            router=self.gate,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class MiniMaxM3(Llama):
    """The decoder of MiniMax M3."""

    other_names = (*OTHER_NAMES, (r"\.index_([qk])_", r".indexer.\1_"))
    unused_tensors = (*Llama.unused_tensors, "*mtp.*")

    def __init__(self, config: ModelConfig) -> None:
        sparse = config.get("dropped_keys", {}).get("sparse_attention_config") or {}
        require_settings(
            ModelConfig(config.to_dict() | sparse),
            use_qk_norm=True,
            qk_norm_type="per_head",
            use_gemma_norm=True,
            attention_output_gate=False,
            scoring_func="sigmoid",
            use_routing_bias=True,
            sparse_score_type="max",
            sparse_init_block=0,
        )
        super().__init__(config)

    def block(self, index: int) -> nn.Module:
        c = self.config
        attention, mlp = self.attention(index), self.mlp(index)
        name = "block_sparse_moe" if isinstance(mlp, MoE) else "mlp"
        block = Block(c.hidden_size, c.rms_norm_eps, attention, mlp, name)
        block.input_layernorm.offset = block.post_attention_layernorm.offset = 1.0
        return block

    def attention(self, index: int) -> nn.Module:
        c = self.config
        if c.layer_types[index] == "full_attention":
            return SelfAttention(c, self.rotary, head_norms=head_norms(c))
        return SparseAttention(c, self.rotary)

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        routed = c.mlp_layer_types[index] == "sparse"
        return MoE(c) if routed else dense_mlp(c, c.dense_intermediate_size)

    def norm(self) -> nn.Module:
        return norm(self.config, self.config.hidden_size)
