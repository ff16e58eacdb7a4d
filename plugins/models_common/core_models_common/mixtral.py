"""Mixtral: Mistral with a mixture of experts."""

from torch import Tensor, nn

from core.layers import Experts, Router
from core_models_common.mistral import Mistral


class Mixture(nn.Module):
    def __init__(self, gate: Router, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class Mixtral(Mistral):
    mlp_name = "block_sparse_moe"

    def mlp(self, depth: int) -> nn.Module:
        c = self.config
        choice = (c.num_local_experts, c.num_experts_per_tok)
        experts = Experts(
            c.hidden_size,
            c.intermediate_size,
            *choice,
            activation=c.hidden_act,
            parts=("w1", "w3", "w2"),
        )
        return Mixture(Router(c.hidden_size, *choice, norm=1), experts)
