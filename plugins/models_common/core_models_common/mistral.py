"""Mistral: Llama with a sliding window."""

from torch import nn

from core_models_common.llama import Llama, SelfAttention


class Mistral(Llama):
    def attention(self, depth: int) -> nn.Module:
        return SelfAttention(self.config, self.rotary, window=self.window(depth))

    def window(self, depth: int) -> int | None:
        kinds = self.config.get("layer_types")
        slides = not kinds or kinds[depth] == "sliding_attention"
        return self.config.get("sliding_window") if slides else None
