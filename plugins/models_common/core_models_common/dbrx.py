"""DBRX: clipped q, k and v, and each projection of all experts stored in one tensor."""

from torch import Tensor, nn

from core.layers import (
    Attention,
    Batch,
    Embedding,
    Experts,
    LayerNorm,
    LMHead,
    Model,
    ModelConfig,
    OutputLinear,
    QKVLinear,
    Rotary,
    Router,
    Stack,
)

EPS = 1e-5


class SelfAttention(nn.Module):
    """Grouped-query attention whose queries, keys and values may be clipped."""

    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        shape = (config.n_heads, config.attn_config["kv_n_heads"], config.d_model // config.n_heads)
        self.clip = config.attn_config.get("clip_qkv")
        self.Wqkv = QKVLinear(config.d_model, *shape, parts=None)
        self.attn = Attention(*shape, rotary=rotary)
        self.out_proj = OutputLinear(*shape, config.d_model)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (t.clamp(-self.clip, self.clip) if self.clip else t for t in self.Wqkv(x))
        return self.out_proj(self.attn(q, k, v, batch))


class MoE(nn.Module):
    """A router and its experts, nested as the checkpoint names them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, ffn = config.d_model, config.ffn_config
        count, top_k = ffn["moe_num_experts"], ffn["moe_top_k"]
        router = Router(hidden, count, top_k, norm=ffn["moe_normalize_expert_weights"] or 0)
        experts = Experts(
            hidden,
            ffn["ffn_hidden_size"],
            count,
            top_k,
            activation=ffn["ffn_act_fn"].get("name", "silu"),
            parts=("w1", "v1", "w2"),
            joined=True,
        )
        self.router, self.experts = (
            nn.ModuleDict({"layer": router}),
            nn.ModuleDict({"mlp": experts}),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts["mlp"](x, self.router["layer"](x))


class Block(nn.Module):
    """A pre-norm block with attention and then experts."""

    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        self.norm_attn_norm = nn.ModuleDict(
            {
                "norm_1": LayerNorm(config.d_model, EPS),
                "attn": SelfAttention(config, rotary),
                "norm_2": LayerNorm(config.d_model, EPS),
            }
        )
        self.ffn = MoE(config)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        norm_1, attn, norm_2 = self.norm_attn_norm.values()
        x, residual = norm_1(x, residual)
        x, residual = norm_2(attn(x, batch), residual)
        return self.ffn(x), residual


class Transformer(nn.Module):
    """The embedding, the blocks and the final norm."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # The hub's configs keep the base in attn_config, and transformers' default would hide it.
        base = config.attn_config.get("rope_theta") or config.rope_parameters["rope_theta"]
        rotary = Rotary(
            config.d_model // config.n_heads, config.rope_parameters | {"rope_theta": base}
        )
        self.wte = Embedding(config.vocab_size, config.d_model)
        self.blocks = Stack((Block(config, rotary) for _ in range(config.n_layers)), config.d_model)
        self.norm_f = LayerNorm(config.d_model, EPS)

    def forward(self, batch: Batch) -> Tensor:
        return self.norm_f(*self.blocks(self.wte(batch.token_ids), None, batch))[0]


class Dbrx(Model):
    """The decoder of DBRX."""

    optional_prefix = "transformer."

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.transformer = Transformer(config)
        self.lm_head = LMHead(config.d_model, config.vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        return self.transformer(batch)
