"""Llama, and the many models that share its architecture."""

from torch import Tensor, nn

from core.layers import (
    Activation,
    Attention,
    Batch,
    ColumnLinear,
    Embedding,
    LMHead,
    Model,
    ModelConfig,
    QKVLinear,
    RMSNorm,
    Rotary,
    RowLinear,
)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.attention_bias
        shape = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        self.qkv_proj = QKVLinear(hidden, *shape, bias=bias)
        self.attn = Attention(*shape, rotary=rotary)
        self.o_proj = RowLinear(config.num_attention_heads * config.head_dim, hidden, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        return self.o_proj(self.attn(q, k, v, batch))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_up_proj = ColumnLinear(hidden, {"gate_proj": width, "up_proj": width}, bias=bias)
        self.act = Activation(config.hidden_act, width, gated=True)
        self.down_proj = RowLinear(width, hidden, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.gate_up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, rotary)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, batch), residual)
        return self.mlp(x), residual


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        rotary = Rotary(config.head_dim, config.rope_parameters)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, rotary) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.embed_tokens(batch.token_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.norm(x, residual)[0]


class Llama(Model):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.model = Decoder(config)
        tied_to = self.model.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = LMHead(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
