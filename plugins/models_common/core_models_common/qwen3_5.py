"""Qwen3.5, 3.6 and 3.8: Qwen3-Next's layers, with a dense MLP or experts in all of them.

Their configs ask for multimodal rope, which is plain rope on text: its three axes all hold the
token's position.
"""

from torch import nn

from core.layers import GatedMLP
from core_models_common.qwen3_next import MoE, Qwen3Next


class Qwen35(Qwen3Next):
    """The decoder of the dense models."""

    grouped_by_key_head = False

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        return GatedMLP(c.hidden_size, c.intermediate_size, c.hidden_act)


class Qwen35Moe(Qwen35):
    """The decoder of the mixture-of-experts models."""

    def mlp(self, index: int) -> nn.Module:
        return MoE(self.config, renormalize=True)
