"""Command-R: one LayerNorm feeds attention and the MLP side by side."""

from torch import Tensor, nn

from core.layers import Batch, LayerNorm
from core_models_common.llama import Llama, SelfAttention, head_dim


class ParallelBlock(nn.Module):
    """A block whose attention and MLP read the same norm, and whose results are added."""

    def __init__(self, norm: nn.Module, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.mlp = norm, attention, mlp

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        return self.self_attn(x, batch) + self.mlp(x), residual


class Cohere(Llama):
    """The decoder of Command-R."""

    interleaved_rope = True

    def block(self, index: int) -> nn.Module:
        return ParallelBlock(self.norm(), self.attention(index), self.mlp(index))

    def attention(self, index: int) -> nn.Module:
        c = self.config
        q_norm, k_norm = (
            LayerNorm(head_dim(c), c.layer_norm_eps, heads=(heads, c.num_key_value_heads))
            for heads in (c.num_attention_heads, c.num_key_value_heads)
        )
        return SelfAttention(c, self.rotary, head_norms=(q_norm, k_norm) if c.use_qk_norm else None)

    def norm(self) -> nn.Module:
        return LayerNorm(self.config.hidden_size, self.config.layer_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden * self.config.logit_scale)
