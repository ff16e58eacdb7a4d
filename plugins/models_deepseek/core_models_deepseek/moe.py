"""Routed and shared experts, and the two generations of router."""

from torch import Tensor, nn

from core.errors import StartupError
from core.layers import Experts, GatedMLP, ModelConfig, Router


def router(config: ModelConfig, default_scoring: str, default_method: str) -> Router:
    scoring = config.get("scoring_func", default_scoring)
    method = config.get("topk_method", default_method)
    if scoring not in ("softmax", "sigmoid") or method not in (
        "greedy",
        "group_limited_greedy",
        "noaux_tc",
    ):
        raise StartupError(f"DeepSeek's routing by {scoring!r} and {method!r} is not supported.")
    grouped, corrected = method != "greedy", method == "noaux_tc"
    normalised = config.get("norm_topk_prob", False) and (
        corrected or config.num_experts_per_tok > 1
    )
    return Router(
        config.hidden_size,
        config.n_routed_experts,
        config.num_experts_per_tok,
        scoring=scoring,
        bias=corrected,
        groups=config.get("n_group", 1) if grouped else 1,
        top_groups=config.get("topk_group", 1) if grouped else 1,
        group_best=2 if corrected else 1,
        norm=1 if normalised else 0,
        # V2 normalises or scales; V3 does both.
        scale=1 if normalised and not corrected else config.routed_scaling_factor,
    )


class MoE(nn.Module):
    """Routed experts, plus shared experts that every token passes through."""

    ends_with = "experts"

    def __init__(self, config: ModelConfig, gate: Router) -> None:
        super().__init__()
        hidden, width, act = config.hidden_size, config.moe_intermediate_size, config.hidden_act
        self.gate = gate
        shared = config.get("n_shared_experts", 0)
        self.shared_experts = GatedMLP(hidden, shared * width, act) if shared else None
        count, top_k = config.n_routed_experts, config.num_experts_per_tok
        self.experts = Experts(
            hidden, width, count, top_k, activation=act, shared=self.shared_experts, router=gate
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))
