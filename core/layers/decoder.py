"""The arrangement that most decoders since Llama share, under the names their checkpoints use."""

from collections.abc import Iterable

from torch import Tensor, nn

from core.attention import Batch
from core.layers.rowwise import RMSNorm
from core.layers.stack import Stack
from core.layers.vocabulary import Embedding


class Block(nn.Module):
    """A pre-norm transformer block: attention and then an MLP. Each residual add is fused into the
    next norm, so the block returns the MLP's output and the residual separately."""

    def __init__(
        self, hidden: int, eps: float, attention: nn.Module, mlp: nn.Module, mlp_name: str = "mlp"
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(hidden, eps, feeds=attention)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(hidden, eps, feeds=mlp)
        self.add_module(mlp_name, mlp)
        self.mlp_name = mlp_name

    @property
    def sequence(self) -> tuple[str, ...]:
        return "input_layernorm", "self_attn", "post_attention_layernorm", self.mlp_name

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, batch), residual)
        return getattr(self, self.mlp_name)(x), residual


class Decoder(nn.Module):
    """An embedding, a stack of blocks and a final norm."""

    def __init__(self, embedding: Embedding, blocks: Iterable[nn.Module], norm: nn.Module) -> None:
        super().__init__()
        self.embed_tokens = embedding
        self.layers = Stack(blocks, embedding.width)
        self.norm = norm

    def forward(self, batch: Batch) -> Tensor:
        x = batch.with_images(self.embed_tokens(batch.token_ids))
        return self.norm(*self.layers(x, None, batch))[0]
