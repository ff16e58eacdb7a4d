"""Qwen3 with a mixture of experts in some or all layers."""

from torch import nn

from core.layers import Experts, Router
from core_models_common.mixtral import Mixture
from core_models_common.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def mlp(self, depth: int) -> nn.Module:
        c = self.config
        if depth in c.get("mlp_only_layers", ()) or (depth + 1) % c.decoder_sparse_step:
            return super().mlp(depth)
        choice = (c.num_experts, c.num_experts_per_tok)
        return Mixture(
            Router(c.hidden_size, *choice, norm=1 if c.norm_topk_prob else 0),
            Experts(c.hidden_size, c.moe_intermediate_size, *choice, activation=c.hidden_act),
        )
