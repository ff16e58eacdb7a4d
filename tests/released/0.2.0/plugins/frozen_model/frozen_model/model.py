"""Llama's mathematics, to start from. Attributes carry the checkpoint's names."""

from core.layers import (
    Attention,
    Batch,
    Decoder,
    Embedding,
    GatedMLP,
    LMHead,
    Model,
    ModelConfig,
    OutputLinear,
    QKVLinear,
    RMSNorm,
    Rotary,
)
from torch import Tensor, nn


def head_dim(config: ModelConfig) -> int:
    return config.get("head_dim", config.hidden_size // config.num_attention_heads)


class SelfAttention(nn.Module):
    """Grouped-query attention with its projections."""

    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        shape = (config.num_attention_heads, config.num_key_value_heads, head_dim(config))
        self.qkv_proj = QKVLinear(config.hidden_size, *shape, bias=config.attention_bias)
        self.attn = Attention(*shape, rotary=rotary)
        self.o_proj = OutputLinear(*shape, config.hidden_size, bias=config.attention_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv_proj(x)  # each [tokens, this rank's heads, head_dim]
        return self.o_proj(self.attn(q, k, v, batch))


class Block(nn.Module):
    """A decoder layer. It returns its output and the residual apart; the next norm adds them."""

    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.self_attn = SelfAttention(config, rotary)
        self.mlp = GatedMLP(
            hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias
        )
        self.input_layernorm = RMSNorm(hidden, eps, feeds=self.self_attn)
        self.post_attention_layernorm = RMSNorm(hidden, eps, feeds=self.mlp)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, batch)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


class FrozenModelForCausalLM(Model):
    """The whole model: an embedding, the blocks, a final norm and the head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.config = config
        self.rotary = Rotary(head_dim(config), config.rope_parameters)
        embedding = Embedding(config.vocab_size, config.hidden_size)
        blocks = (Block(config, self.rotary) for _ in range(config.num_hidden_layers))
        self.model = Decoder(embedding, blocks, RMSNorm(config.hidden_size, config.rms_norm_eps))
        tied_to = embedding if config.tie_word_embeddings else None
        self.lm_head = LMHead(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        x = self.model.embed_tokens(batch.token_ids)  # [tokens, hidden], of every request
        x, residual = self.model.layers(x, None, batch)
        return self.model.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
