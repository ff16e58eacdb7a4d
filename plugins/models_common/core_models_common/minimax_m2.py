"""MiniMax M2 to M2.7: experts in every layer, and norms over all query heads and all key heads."""

from torch import Tensor, nn

from core.errors import UnsupportedModelError
from core.layers import Batch, Experts, ModelConfig, QKNorm, Rotary, Router, StackedLayout
from core_models_common.llama import Llama, SelfAttention, head_dim
from core_models_common.mixtral import MoE

OTHER_NAMES = (
    (r"\.gate\.e_score_correction_bias$", ".e_score_correction_bias"),
    (r"\.block_sparse_moe\.", ".mlp."),  # as transformers has it in memory
)
"""These hold for M3 too."""


def require_settings(config: ModelConfig, **implemented: object) -> None:
    """Refuse a config that gives any of these keys another value. transformers ignores them."""
    others = [
        f"{key} is {config.get(key)!r} and not {value!r}"
        for key, value in implemented.items()
        if config.get(key, value) != value
    ]
    if others:
        raise UnsupportedModelError(
            f"Core lacks this variant of MiniMax, in which {', '.join(others)}. Choose another "
            "model, or install a plugin for it."
        )


class NormedAttention(SelfAttention):
    """Grouped-query attention whose queries and keys are each normalised over all their heads."""

    ends_with = "o_proj"

    def __init__(self, c: ModelConfig, rotary: Rotary) -> None:
        super().__init__(c, rotary)
        heads = (c.num_attention_heads, c.num_key_value_heads)
        self.qk_norm = QKNorm(*heads, head_dim(c), c.rms_norm_eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        return self.o_proj(self.attn(*self.qk_norm(q, k), v, batch))


class MiniMaxM2(Llama):
    """The decoder of MiniMax M2.x. Its checkpoints hold no MTP layers, whatever the config says."""

    mlp_name = "block_sparse_moe"
    other_names = OTHER_NAMES

    def __init__(self, config: ModelConfig) -> None:
        require_settings(
            config,
            use_qk_norm=True,
            qk_norm_type="per_layer",
            scoring_func="sigmoid",
            use_routing_bias=True,
            shared_intermediate_size=0,
        )
        # The published configs give the rope's width as `rotary_dim`.
        fraction = config.get("rotary_dim", head_dim(config)) / head_dim(config)
        rope = {"partial_rotary_factor": fraction} | config.rope_parameters
        super().__init__(ModelConfig(config.to_dict() | {"rope_parameters": rope}))

    def attention(self, index: int) -> nn.Module:
        return NormedAttention(self.config, self.rotary)

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        hidden, count, top_k = c.hidden_size, c.num_local_experts, c.num_experts_per_tok
        experts = Experts(
            *(hidden, c.intermediate_size, count, top_k),
            activation=c.hidden_act,
            parts=("w1", "w3", "w2"),
            stacked=StackedLayout(),
        )
        return MoE(Router(hidden, count, top_k, scoring="sigmoid", bias=True, norm=1), experts)
