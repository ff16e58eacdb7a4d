"""The multi-token-prediction layer, which checkpoints store after the last real one."""

import torch
from torch import Tensor, nn

from core.errors import StartupError
from core.layers import Batch, Block, Context, Embedding, Layer, Linear, ModelConfig, RMSNorm


class MTPLayer(Block, Layer):
    """A block that predicts the token after next, from a hidden state and the next token.

    It shares the model's embedding and head. The checkpoint's copies of them are not read.
    """

    def __init__(
        self, config: ModelConfig, attention: nn.Module, mlp: nn.Module, embedding: Embedding
    ) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        super().__init__(hidden, eps, attention, mlp)
        self.embed = embedding.forward
        self.enorm, self.hnorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.eh_proj = Linear(2 * hidden, hidden)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(hidden, eps)})

    def plan(self, context: Context, name: str) -> None:
        if not context.checkpoint.synthetic and f"{name}.enorm.weight" not in context.checkpoint:
            raise StartupError(
                f"The config promises an MTP layer, but the checkpoint has no {name}; conversions "
                'often drop it. Use the original checkpoint, or "method": "ngram".'
            )

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:  # type: ignore[override]
        both = [self.enorm(self.embed(batch.token_ids))[0], self.hnorm(hidden)[0]]
        x, residual = super().forward(self.eh_proj(torch.cat(both, dim=-1)), None, batch)
        return self.shared_head["norm"](x, residual)[0]
