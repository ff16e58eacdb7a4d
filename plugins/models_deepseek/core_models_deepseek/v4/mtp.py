"""V4's multi-token-prediction layer, which continues from the model's residual streams."""

import torch
from torch import Tensor, nn

from core.errors import StartupError
from core.layers import Batch, Context, Embedding, Layer, Linear, ModelConfig, RMSNorm
from core_models_deepseek.v4.block import Block, connection


def with_streams(normed: Tensor, streams: Tensor) -> Tensor:
    """The hidden states of a model that drafts: what the LM head reads, and then the streams."""
    return torch.cat([normed, streams.flatten(1)], dim=1)


class MTPLayer(Block, Layer):
    """A block that predicts the token after next, from the streams and the next token.

    It shares the model's embedding and LM head, and has its own connection and norm before that.
    """

    def __init__(self, config: ModelConfig, attention: nn.Module, embedding: Embedding) -> None:
        super().__init__(config, attention, hashed=False)
        self.width, eps = config.hidden_size, config.rms_norm_eps
        self.embed = embedding.forward
        self.e_proj, self.h_proj = (Linear(self.width, self.width) for _ in range(2))
        self.enorm, self.hnorm = RMSNorm(self.width, eps), RMSNorm(self.width, eps)
        self.hc_head = connection(config, "norm")

    def plan(self, context: Context, name: str) -> None:
        if not context.checkpoint.synthetic and f"{name}.enorm.weight" not in context.checkpoint:
            raise StartupError(
                "The config promises an MTP layer, but the checkpoint has no mtp.0.enorm. "
                'Conversions often drop the layer, and DSpark releases replace it. Use "method": '
                '"ngram", or a checkpoint that has it.'
            )

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:  # type: ignore[override]
        streams = hidden[:, self.width :].unflatten(1, (-1, self.width))
        streams = self.h_proj(self.hnorm(streams)[0])
        x = self.e_proj(self.enorm(self.embed(batch.token_ids))[0])  # which joins every stream
        return with_streams(*self.hc_head(*super().forward(x, streams, batch))[:2])
