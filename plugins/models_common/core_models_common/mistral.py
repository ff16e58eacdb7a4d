"""Mistral: Llama with a sliding window."""

from torch import nn

from core_models_common.llama import Llama, SelfAttention


class Mistral(Llama):
    """The Mistral decoder. Without `layer_types`, every layer has the config's window."""

    def attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.rotary, window=self.window(index))

    def window(self, index: int) -> int | None:
        types = self.config.get("layer_types")
        slides = not types or types[index] == "sliding_attention"
        return self.config.get("sliding_window") if slides else None
