"""V4's block: attention and experts, each behind a hyper-connection."""

from torch import Tensor, nn

from core.layers import (
    Batch,
    Experts,
    GatedMLP,
    Handoff,
    HashRouter,
    HyperConnection,
    ModelConfig,
    Router,
)
from core.ops import Swiglu


def connection(config: ModelConfig, norm: str, feeds: nn.Module | None = None) -> HyperConnection:
    """The hyper-connection before the sublayer that it `feeds`, or else before the LM head."""
    return HyperConnection(
        config.hidden_size,
        config.hc_mult,
        rounds=config.hc_sinkhorn_iters if feeds else 0,
        eps=config.hc_eps,
        norm=norm,
        norm_eps=config.rms_norm_eps,
        feeds=feeds,
    )


class MoE(nn.Module):
    """Routed experts and a shared one, all with a clamped SwiGLU. If `hashed`, a token's id chooses
    its experts."""

    def __init__(self, config: ModelConfig, hashed: bool) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_intermediate_size
        sizes = (config.n_routed_experts, config.num_experts_per_tok)
        rule = {"scoring": config.scoring_func, "norm": 1, "scale": config.routed_scaling_factor}
        self.hashed = hashed
        if hashed:
            self.gate: Router = HashRouter(hidden, *sizes, config.vocab_size, **rule)
        else:
            self.gate = Router(hidden, *sizes, bias=True, **rule)
        swiglu = Swiglu(float(config.swiglu_limit))
        self.shared_experts = shared = GatedMLP(hidden, width, "silu", swiglu=swiglu)
        parts = ("w1", "w3", "w2")
        self.experts = Experts(
            hidden, width, *sizes, parts=parts, shared=shared, swiglu=swiglu, router=self.gate
        )

    def forward(self, x: Tensor, token_ids: Tensor) -> Tensor:
        return self.experts(x, self.gate(x, token_ids) if self.hashed else self.gate(x))


class Block(nn.Module):
    """A block of V4. Each sublayer's output is mixed into the residual streams by the connection
    after it, so the block returns the experts' output, the streams and that mixing separately."""

    def __init__(self, config: ModelConfig, attention: nn.Module, hashed: bool) -> None:
        super().__init__()
        self.attn, self.ffn = attention, MoE(config, hashed)
        self.hc_attn = connection(config, "attn_norm", self.attn)
        self.hc_ffn = connection(config, "ffn_norm", self.ffn)
        hidden, streams = config.hidden_size, config.hc_mult
        mixing = Handoff((1 + streams, streams), "float32")
        self.hands_on = (Handoff((hidden,)), Handoff((streams, hidden)), mixing)

    def forward(
        self, x: Tensor, streams: Tensor | None, batch: Batch, mixing: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, streams, mixing = self.hc_attn(x, streams, mixing)
        x, streams, mixing = self.hc_ffn(self.attn(x, batch), streams, mixing)
        return self.ffn(x, batch.token_ids), streams, mixing
