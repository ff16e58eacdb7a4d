"""Qwen2 and Qwen2.5: biases on q, k and v, and a window in the layers that the config names."""

from torch import nn

from core_models_common.llama import SelfAttention
from core_models_common.mistral import Mistral


class Qwen2(Mistral):
    """The decoder of Qwen2 and Qwen2.5."""

    def attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.rotary, window=self.window(index), qkv_bias=True)
