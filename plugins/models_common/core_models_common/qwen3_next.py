"""Qwen3-Next: gated delta nets with full attention in every fourth layer, and an MTP layer."""

import torch
from torch import Tensor, nn

from core.errors import StartupError
from core.layers import (
    Attention,
    Batch,
    Context,
    Embedding,
    Experts,
    Gate,
    GatedDeltaNet,
    GatedMLP,
    Layer,
    Linear,
    ModelConfig,
    NormPair,
    OutputLinear,
    QKVLinear,
    RMSNorm,
    Rotary,
    Router,
    SharedExpertGate,
    StackedLayout,
)
from core_models_common.llama import Llama


def rms_norm(c: ModelConfig, width: int, feeds: nn.Module | None = None) -> RMSNorm:
    """Multiplies by 1 + weight, as every norm outside the gated delta nets does."""
    return RMSNorm(width, c.rms_norm_eps, offset=1.0, feeds=feeds)


class GatedAttention(nn.Module):
    """Full attention whose output is scaled by the sigmoid of a gate, which `q_proj` also makes."""

    ends_with = "o_proj"

    def __init__(self, c: ModelConfig, rotary: Rotary) -> None:
        super().__init__()
        heads, bias = (c.num_attention_heads, c.num_key_value_heads), c.attention_bias
        self.qkv_proj = QKVLinear(c.hidden_size, *heads, c.head_dim, gated=True, bias=bias)
        self.q_norm, self.k_norm = rms_norm(c, c.head_dim), rms_norm(c, c.head_dim)
        self.head_norms = NormPair(self.q_norm, self.k_norm)
        self.attn = Attention(*heads, c.head_dim, rotary=rotary)
        self.gate = Gate("sigmoid", c.head_dim, heads=heads)
        self.o_proj = OutputLinear(*heads, c.head_dim, c.hidden_size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, gate = self.qkv_proj(x)
        attended = self.attn(*self.head_norms(q, k), v, batch)
        return self.o_proj(self.gate(attended, gate))


class MoE(nn.Module):
    """Routed experts, plus a shared expert that each token scales by a sigmoid gate."""

    ends_with = "experts"

    def __init__(self, c: ModelConfig, *, renormalize: bool) -> None:
        super().__init__()
        hidden, experts, top_k = c.hidden_size, c.num_experts, c.num_experts_per_tok
        self.gate = Router(hidden, experts, top_k, norm=1 if renormalize else 0)
        self.shared_expert = GatedMLP(hidden, c.shared_expert_intermediate_size, c.hidden_act)
        self.shared_expert_gate = SharedExpertGate(hidden)
        self.experts = Experts(
            hidden,
            c.moe_intermediate_size,
            experts,
            top_k,
            activation=c.hidden_act,
            shared=self.shared_expert,
            shared_gate=self.shared_expert_gate,
            stacked=StackedLayout(),
            router=self.gate,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.gate(x))


class HybridBlock(nn.Module):
    """A pre-norm block whose token mixer is either a gated delta net or full attention."""

    def __init__(self, c: ModelConfig, mixer: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.mixer_name = "linear_attn" if isinstance(mixer, GatedDeltaNet) else "self_attn"
        self.input_layernorm = rms_norm(c, c.hidden_size, feeds=mixer)
        self.add_module(self.mixer_name, mixer)
        self.post_attention_layernorm = rms_norm(c, c.hidden_size, feeds=mlp)
        self.mlp = mlp

    @property
    def sequence(self) -> tuple[str, ...]:
        return "input_layernorm", self.mixer_name, "post_attention_layernorm", "mlp"

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x = getattr(self, self.mixer_name)(x, batch)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


class MTPLayer(Layer):
    """The multi-token-prediction layer: one block that shares the model's embedding and head."""

    def __init__(self, c: ModelConfig, block: HybridBlock, embedding: Embedding) -> None:
        super().__init__()
        self.embed = embedding.forward  # a method, so that the embedding is not also a child here
        self.pre_fc_norm_embedding = rms_norm(c, c.hidden_size)
        self.pre_fc_norm_hidden = rms_norm(c, c.hidden_size)
        self.fc = Linear(2 * c.hidden_size, c.hidden_size)
        self.layers = nn.ModuleList([block])
        self.norm = rms_norm(c, c.hidden_size)

    def plan(self, context: Context, name: str) -> None:
        if not context.checkpoint.synthetic and f"{name}.norm.weight" not in context.checkpoint:
            raise StartupError(
                f"The checkpoint has no MTP layer (no {name}.* tensors); conversions often drop "
                'it. Use the original checkpoint, or "method": "ngram".'
            )

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        embedded = self.pre_fc_norm_embedding(self.embed(batch.token_ids))[0]
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)[0]], dim=-1))
        return self.norm(*self.layers[0](x, None, batch))[0]


class Qwen3Next(Llama):
    """The decoder of Qwen3-Next, on which Qwen3.5 builds."""

    unused_tensors = ("mtp.*",)  # read only when the MTP layer drafts
    grouped_by_key_head = True
    """Whether the rows of a gated delta net's input projections are ordered by key head."""

    def block(self, index: int) -> nn.Module:
        return HybridBlock(self.config, self.attention(index), self.mlp(index))

    def attention(self, index: int) -> nn.Module:
        c = self.config
        if c.layer_types[index] == "full_attention":
            return GatedAttention(c, self.rotary)
        if c.hidden_act != "silu":
            raise StartupError(f'Gated delta nets need "hidden_act": "silu", not {c.hidden_act!r}.')
        return GatedDeltaNet(
            c.hidden_size,
            c.linear_num_key_heads,
            c.linear_num_value_heads,
            c.linear_key_head_dim,
            c.linear_value_head_dim,
            kernel_size=c.linear_conv_kernel_dim,
            eps=c.rms_norm_eps,
            grouped=self.grouped_by_key_head,
        )

    def mlp(self, index: int) -> nn.Module:
        c = self.config
        dense = index in c.get("mlp_only_layers", ()) or (index + 1) % c.decoder_sparse_step
        if dense or not c.num_experts:
            return super().mlp(index)
        return MoE(c, renormalize=c.norm_topk_prob)

    def norm(self) -> nn.Module:
        return rms_norm(self.config, self.config.hidden_size)

    def add_mtp(self) -> nn.Module | None:
        c = self.config
        # Qwen3-Next's checkpoints have the layer, though its config does not mention it.
        if not c.get("mtp_num_hidden_layers", 1):
            return None
        block = HybridBlock(c, GatedAttention(c, self.rotary), self.mlp(0))
        self.mtp = MTPLayer(c, block, self.model.embed_tokens)
        return self.mtp
