"""Nemotron 3 and Nemotron-H: each block is one of Mamba-2, attention, an MLP or experts."""

import math

from torch import Tensor, nn

from core.errors import StartupError
from core.layers import (
    MLP,
    Batch,
    Embedding,
    Experts,
    Linear,
    LMHead,
    Mamba2,
    Model,
    ModelConfig,
    RMSNorm,
    Router,
    Stack,
)
from core_models_common.llama import SelfAttention


class MoE(nn.Module):
    """Ungated experts and a shared one, routed as in DeepSeek V3.

    With `moe_latent_size`, the routed experts work in a narrower space than the residual's.
    """

    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        hidden, act, bias = c.hidden_size, c.mlp_hidden_act, c.mlp_bias
        self.latent = c.get("moe_latent_size")
        self.gate = Router(
            hidden,
            c.n_routed_experts,
            c.num_experts_per_tok,
            scoring="sigmoid",
            bias=True,
            groups=c.n_group,
            top_groups=c.topk_group,
            group_best=2,
            norm=1 if c.norm_topk_prob else 0,
            scale=c.routed_scaling_factor,
        )
        self.shared_experts = MLP(hidden, c.moe_shared_expert_intermediate_size, act, bias=bias)
        self.experts = Experts(
            self.latent or hidden,
            c.moe_intermediate_size,
            c.n_routed_experts,
            c.num_experts_per_tok,
            activation=act,
            gated=False,
            shared=None if self.latent else self.shared_experts,
            router=self.gate,
        )
        if self.latent:
            self.fc1_latent_proj = Linear(hidden, self.latent, bias=bias)
            self.fc2_latent_proj = Linear(self.latent, hidden, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if not self.latent:
            return self.experts(x, self.gate(x))
        routed = self.experts(self.fc1_latent_proj(x), self.gate(x))
        return self.fc2_latent_proj(routed) + self.shared_experts(x)


def mamba(c: ModelConfig) -> Mamba2:
    lowest, highest = c.get("time_step_limit", (0, math.inf))
    if lowest > 0 or highest < math.inf:
        raise StartupError(
            f"The config limits Mamba-2's step size to [{lowest}, {highest}], which is not "
            """supported. To run without the limit, add --hf-overrides '{"time_step_limit": """
            """[0.0, Infinity]}'."""
        )
    if c.mamba_hidden_act != "silu":
        raise StartupError(f'Mamba-2 needs "mamba_hidden_act": "silu", not {c.mamba_hidden_act!r}.')
    return Mamba2(
        c.hidden_size,
        c.n_groups,
        c.mamba_num_heads,
        c.ssm_state_size,
        c.mamba_head_dim,
        kernel_size=c.conv_kernel,
        eps=c.layer_norm_epsilon,
        bias=c.use_bias,
        conv_bias=c.use_conv_bias,
    )


def mixer(c: ModelConfig, layer_type: str) -> nn.Module:
    match layer_type:
        case "linear_attention":
            return mamba(c)
        case "full_attention":
            return SelfAttention(c, rotary=None)  # the Mamba-2 layers supply the order of tokens
        case "moe":
            return MoE(c)
        case "mlp":
            return MLP(c.hidden_size, c.intermediate_size, c.mlp_hidden_act, bias=c.mlp_bias)
    raise StartupError(f"The config names a layer of the unknown type {layer_type!r}.")


class Block(nn.Module):
    """A norm and a single mixer. Like `core.layers.Block`, it leaves its sum to the next norm."""

    def __init__(self, c: ModelConfig, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon, feeds=mixer)
        self.mixer, self.has_cache = mixer, isinstance(mixer, Mamba2 | SelfAttention)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.norm(x, residual)
        return self.mixer(x, batch) if self.has_cache else self.mixer(x), residual


class Backbone(nn.Module):
    """The embedding, the blocks and the final norm."""

    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        self.embeddings = Embedding(c.vocab_size, c.hidden_size)
        self.layers = Stack((Block(c, mixer(c, t)) for t in c.layers_block_type), c.hidden_size)
        self.norm_f = RMSNorm(c.hidden_size, c.layer_norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        return self.norm_f(*self.layers(self.embeddings(batch.token_ids), None, batch))[0]


class NemotronH(Model):
    """The decoder of Nemotron 3 and Nemotron-H."""

    optional_prefix = "backbone."
    unused_tensors = ("mtp.*",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = Backbone(config)
        tied_to = self.backbone.embeddings if config.tie_word_embeddings else None
        self.lm_head = LMHead(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        return self.backbone(batch)
