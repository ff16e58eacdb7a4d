"""Qwen3: a norm on each head of q and k."""

from torch import nn

from core.layers import RMSNorm
from core_models_common.llama import SelfAttention, head_dim
from core_models_common.mistral import Mistral


class Qwen3(Mistral):
    """The decoder of the dense Qwen3 models."""

    def attention(self, index: int) -> nn.Module:
        width, eps = head_dim(self.config), self.config.rms_norm_eps
        norms = (RMSNorm(width, eps), RMSNorm(width, eps))
        return SelfAttention(self.config, self.rotary, window=self.window(index), head_norms=norms)
