"""Qwen3 with a mixture of experts in some or all layers."""

from torch import nn

from core.layers import Experts, Router
from core_models_common.mixtral import MoE
from core_models_common.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    """The decoder of Qwen3's mixture-of-experts models."""

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        if index in c.get("mlp_only_layers", ()) or (index + 1) % c.decoder_sparse_step:
            return super().mlp(index)
        count, top_k = c.num_experts, c.num_experts_per_tok
        return MoE(
            Router(c.hidden_size, count, top_k, norm=1 if c.norm_topk_prob else 0),
            Experts(c.hidden_size, c.moe_intermediate_size, count, top_k, activation=c.hidden_act),
        )
