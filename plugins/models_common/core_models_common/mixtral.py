"""Mixtral: Mistral with a mixture of experts."""

from torch import Tensor, nn

from core.layers import Experts, Router
from core_models_common.mistral import Mistral


class MoE(nn.Module):
    """A router, which checkpoints call `gate`, and its experts."""

    ends_with = "experts"

    def __init__(self, gate: Router, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class Mixtral(Mistral):
    """The Mixtral decoder."""

    mlp_name = "block_sparse_moe"
    other_names = ((r"\.block_sparse_moe\.", ".mlp."),)  # as in transformers 5, and its adapters

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        count, top_k = c.num_local_experts, c.num_experts_per_tok
        experts = Experts(
            c.hidden_size,
            c.intermediate_size,
            count,
            top_k,
            activation=c.hidden_act,
            parts=("w1", "w3", "w2"),
        )
        return MoE(Router(c.hidden_size, count, top_k, norm=1), experts)
