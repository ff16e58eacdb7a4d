"""GPT-2: learnt positions, LayerNorm, and matrices that are stored transposed."""

from torch import Tensor, nn

from core.layers import (
    Activation,
    Attention,
    Batch,
    ColumnLinear,
    Embedding,
    LayerNorm,
    LMHead,
    Model,
    ModelConfig,
    OutputLinear,
    QKVLinear,
    RowLinear,
    Stack,
)


class SelfAttention(nn.Module):
    """Multi-head attention, with q, k and v stored as one matrix."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        hidden, heads = config.n_embd, config.n_head
        shape = (heads, heads, hidden // heads)
        scale = (hidden // heads) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        self.c_attn = QKVLinear(hidden, *shape, parts=None, bias=True, transposed=True)
        self.attn = Attention(*shape, scale=scale)
        self.c_proj = OutputLinear(*shape, hidden, bias=True, transposed=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.c_attn(x)
        return self.c_proj(self.attn(q, k, v, batch))


class MLP(nn.Module):
    """An ungated MLP with biases."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.get("n_inner", 4 * config.n_embd)
        self.c_fc = ColumnLinear(config.n_embd, width, bias=True, transposed=True)
        self.act = Activation(config.activation_function, width)
        self.c_proj = RowLinear(width, config.n_embd, bias=True, transposed=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.act(self.c_fc(x)))


class Block(nn.Module):
    """A pre-norm block with attention and then an MLP."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=True)
        self.attn = SelfAttention(config, index)
        self.ln_2 = LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=True)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.ln_1(x, residual)
        x, residual = self.ln_2(self.attn(x, batch), residual)
        return self.mlp(x), residual


class Decoder(nn.Module):
    """The token and position embeddings, the blocks and the final norm."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.h = Stack((Block(config, index) for index in range(config.n_layer)), config.n_embd)
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon, bias=True)

    def forward(self, batch: Batch) -> Tensor:
        # The first block's norm adds the two.
        x, residual = self.wte(batch.token_ids), self.wpe(batch.positions)
        return self.ln_f(*self.h(x, residual, batch))[0]


class GPT2(Model):
    """The decoder of GPT-2."""

    optional_prefix = "transformer."
    unused_tensors = ("*.attn.bias", "*.attn.masked_bias")  # causal masks

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.transformer = Decoder(config)
        tied_to = self.transformer.wte if config.tie_word_embeddings else None
        self.lm_head = LMHead(config.n_embd, config.vocab_size, tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        return self.transformer(batch)
