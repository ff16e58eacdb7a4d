"""Gemma 3: window and full attention with a rope for each, and norms around both branches."""

from torch import Tensor, nn

from core.errors import StartupError
from core.layers import (
    Batch,
    Decoder,
    Embedding,
    GatedMLP,
    LMHead,
    Model,
    ModelConfig,
    RMSNorm,
    Rotary,
)
from core_models_common.llama import SelfAttention


def rms_norm(c: ModelConfig, width: int, feeds: nn.Module | None = None) -> RMSNorm:
    """Multiplies by 1 + weight."""
    return RMSNorm(width, c.rms_norm_eps, offset=1.0, feeds=feeds)


def window(c: ModelConfig, index: int) -> int | None:
    return c.sliding_window if c.layer_types[index] == "sliding_attention" else None


class Block(nn.Module):
    """Attention and then an MLP, each with a norm before it and another after it."""

    def __init__(self, c: ModelConfig, index: int, rotary: Rotary) -> None:
        super().__init__()
        self.self_attn = SelfAttention(
            c,
            rotary,
            head_norms=(rms_norm(c, c.head_dim), rms_norm(c, c.head_dim)),
            window=window(c, index),
            scale=c.query_pre_attn_scalar**-0.5,
        )
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, c.hidden_activation)
        self.input_layernorm = rms_norm(c, c.hidden_size, feeds=self.self_attn)
        self.post_attention_layernorm = rms_norm(c, c.hidden_size)
        self.pre_feedforward_layernorm = rms_norm(c, c.hidden_size, feeds=self.mlp)
        self.post_feedforward_layernorm = rms_norm(c, c.hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, batch))[0]
        x, residual = self.pre_feedforward_layernorm(x, residual)
        return self.post_feedforward_layernorm(self.mlp(x))[0], residual


class Gemma3(Model):
    """The decoder of Gemma 3. Gemma 4 shares its scaled embedding and its soft-capped head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.get("use_bidirectional_attention") in (True, "all"):
            raise StartupError(
                "The config sets use_bidirectional_attention, so this is an embedding model. "
                "Choose one that generates text."
            )
        hidden, vocabulary = config.hidden_size, config.vocab_size
        embedding = Embedding(vocabulary, hidden, scale=hidden**0.5)
        self.model = self.decoder(config, embedding)
        self.lm_head = LMHead(
            hidden,
            vocabulary,
            tied_to=embedding if config.tie_word_embeddings else None,
            soft_cap=config.get("final_logit_softcapping"),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def decoder(self, c: ModelConfig, embedding: Embedding) -> Decoder:
        rotaries = {t: Rotary(c.head_dim, c.rope_parameters[t]) for t in set(c.layer_types)}
        blocks = (Block(c, index, rotaries[t]) for index, t in enumerate(c.layer_types))
        return Decoder(embedding, blocks, rms_norm(c, c.hidden_size))
