"""Multi-head latent attention, with V3.2's indexer."""

from torch import Tensor, nn

from core.layers import (
    Batch,
    LatentAttention,
    LayerNorm,
    Linear,
    ModelConfig,
    NormPair,
    OutputLinear,
    QueryLinear,
    RMSNorm,
    Rotary,
    SparseIndex,
    yarn_magnitude,
)

INNER_EPS = 1e-6  # The norms on latents and indexer keys use this, and not rms_norm_eps.


def softmax_scale(config: ModelConfig) -> float:
    """Includes YaRN's magnitude, squared, which applies to the unrotated dimensions too."""
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    return scale


class HeadWeights(Linear):
    """The projection that weights the indexer's heads."""

    role = "router"  # like a router's, its output decides a top-k, so -q leaves it alone


class Indexer(nn.Module):
    """V3.2's indexer, which picks the earlier tokens that each token attends to.

    Only the ranking of its scores matters, so their constant factors are left out.
    """

    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        heads, width = config.index_n_heads, config.index_head_dim
        self.wq_b = Linear(config.q_lora_rank, heads * width)
        self.wk = Linear(config.hidden_size, width)
        self.k_norm = LayerNorm(width, INNER_EPS, bias=True)
        self.weights_proj = HeadWeights(config.hidden_size, heads)
        self.index = SparseIndex(heads, width, config.index_topk, rotary=rotary)

    def forward(self, x: Tensor, q_latent: Tensor, batch: Batch) -> Tensor:
        key = self.k_norm(self.wk(x))[0]
        return self.index(self.wq_b(q_latent), key, self.weights_proj(x), batch)


class SelfAttention(nn.Module):
    """Multi-head latent attention (MLA), with its low-rank projections and their norms."""

    ends_with = "o_proj"

    def __init__(
        self, config: ModelConfig, rotary: Rotary, index_rotary: Rotary | None, sparse: bool = False
    ) -> None:
        """With an `index_rotary` it has an indexer. Any other `sparse` layer is given positions."""
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        latent, rope, key = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
        self.q_rank = config.get("q_lora_rank")
        self.widths = [latent, rope]
        down = {"kv_a_proj_with_mqa": latent + rope}
        self.kv_a_layernorm = RMSNorm(latent, INNER_EPS)
        if self.q_rank:
            self.widths, down = [self.q_rank, *self.widths], {"q_a_proj": self.q_rank} | down
            self.q_b_proj = QueryLinear(self.q_rank, heads, key + rope)
            self.q_a_layernorm = RMSNorm(self.q_rank, INNER_EPS, feeds=self.q_b_proj)
            self.latent_norms = NormPair(self.q_a_layernorm, self.kv_a_layernorm)
        else:
            self.q_proj = QueryLinear(hidden, heads, key + rope)
        self.a_proj = Linear(hidden, down, bias=bias)
        self.indexer = Indexer(config, index_rotary) if index_rotary else None
        self.attn = LatentAttention(
            *(heads, latent, key, config.v_head_dim),
            rotary=rotary,
            scale=softmax_scale(config),
            sparse=sparse or bool(self.indexer),
        )
        self.o_proj = OutputLinear(heads, heads, config.v_head_dim, hidden, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attend(x, batch)[0]

    def attend(
        self, x: Tensor, batch: Batch, selected: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the positions attended to: the indexer's, or else `selected`."""
        *q_low, latent, k_rope = self.a_proj(x).split_with_sizes(self.widths, dim=-1)
        if self.q_rank:
            q_latent, latent = self.latent_norms(q_low[0], latent)
            q = self.q_b_proj(q_latent)
            selected = self.indexer(x, q_latent, batch) if self.indexer else selected
        else:
            q, latent = self.q_proj(x), self.kv_a_layernorm(latent)[0]
        return self.o_proj(self.attn(q, latent, k_rope, batch, selected)), selected
