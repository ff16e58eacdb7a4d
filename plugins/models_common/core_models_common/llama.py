"""Llama. Its relatives subclass it, and replace the pieces in which they differ."""

from typing import Any

from torch import Tensor, nn

from core.layers import (
    Attention,
    Batch,
    Block,
    Decoder,
    Embedding,
    GatedMLP,
    LMHead,
    Model,
    ModelConfig,
    NormPair,
    OutputLinear,
    QKVLinear,
    RMSNorm,
    Rotary,
)


def head_dim(config: ModelConfig) -> int:
    return config.get("head_dim", config.hidden_size // config.num_attention_heads)


class SelfAttention(nn.Module):
    """Grouped-query attention with its projections. `options` are passed to `Attention`."""

    ends_with = "o_proj"

    def __init__(
        self,
        config: ModelConfig,
        rotary: Rotary | None,
        *,
        qkv_bias: bool = False,
        head_norms: tuple[nn.Module, nn.Module] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.get("attention_bias", False)
        shape = (config.num_attention_heads, config.num_key_value_heads, head_dim(config))
        self.qkv_proj = QKVLinear(hidden, *shape, bias=bias or qkv_bias)
        self.q_norm = head_norms[0] if head_norms else None
        self.k_norm = head_norms[1] if head_norms else None
        self.head_norms = NormPair(*head_norms) if head_norms else None
        self.attn = Attention(*shape, rotary=rotary, **options)
        self.o_proj = OutputLinear(*shape, hidden, bias=bias and not qkv_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        if self.head_norms:
            q, k = self.head_norms(q, k)
        return self.o_proj(self.attn(q, k, v, batch))


class Llama(Model):
    """The Llama decoder. `block`, `attention`, `mlp` and `norm` build the parts that vary."""

    interleaved_rope = False
    mlp_name = "mlp"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.config = config
        self.rotary = Rotary(
            head_dim(config), config.rope_parameters, interleaved=self.interleaved_rope
        )
        embedding = Embedding(config.vocab_size, config.hidden_size)
        self.model = Decoder(
            embedding, map(self.block, range(config.num_hidden_layers)), self.norm()
        )
        tied_to = embedding if config.tie_word_embeddings else None
        self.lm_head = LMHead(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def block(self, index: int) -> nn.Module:
        hidden, eps = self.config.hidden_size, self.config.rms_norm_eps
        return Block(hidden, eps, self.attention(index), self.mlp(index), self.mlp_name)

    def attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.rotary)

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        return GatedMLP(
            c.hidden_size, c.intermediate_size, c.hidden_act, bias=c.get("mlp_bias", False)
        )

    def norm(self) -> nn.Module:
        return RMSNorm(self.config.hidden_size, self.config.rms_norm_eps)
