"""Qwen3 with a mixture of experts in some or all layers."""

from torch import nn

from core.layers import Experts, Router, StackedLayout
from core_models_common.mixtral import MoE
from core_models_common.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    """The decoder of Qwen3's mixture-of-experts models."""

    stacked = StackedLayout()

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        if index in c.get("mlp_only_layers", ()) or (index + 1) % c.decoder_sparse_step:
            return super().mlp(index)
        hidden, width, act = c.hidden_size, c.moe_intermediate_size, c.hidden_act
        count, top_k = c.num_experts, c.num_experts_per_tok
        return MoE(
            Router(hidden, count, top_k, norm=1 if self.renormalizes() else 0),
            Experts(hidden, width, count, top_k, activation=act, stacked=self.stacked),
        )

    def renormalizes(self) -> bool:
        return self.config.norm_topk_prob


class Qwen3VLMoe(Qwen3Moe):
    """The decoder of Qwen3-VL's mixture-of-experts models, which always renormalise."""

    stacked = StackedLayout(transposed=True)

    def renormalizes(self) -> bool:
        return True
