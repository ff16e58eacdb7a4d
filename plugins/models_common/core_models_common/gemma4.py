"""Gemma 4. Each model size uses some of these features:

- full-attention layers with wider and fewer KV heads, whose values are their unnormed keys;
- final layers that have no keys or values, and read an earlier layer's cache;
- an extra embedding for each layer;
- experts beside the dense MLP.
"""

import torch
from torch import Tensor, nn

from core.errors import StartupError
from core.layers import (
    Attention,
    Batch,
    Decoder,
    Embedding,
    Experts,
    Gate,
    GatedMLP,
    Handoff,
    Linear,
    ModelConfig,
    NormPair,
    OutputLinear,
    QKVLinear,
    RMSNorm,
    Rotary,
    Router,
    SharedKVAttention,
    StackedLayout,
)
from core_models_common.gemma3 import Gemma3, window


def rms_norm(c: ModelConfig, width: int, feeds: nn.Module | None = None) -> RMSNorm:
    """Multiplies by the weight, where Gemma 3 multiplies by 1 + weight."""
    return RMSNorm(width, c.rms_norm_eps, feeds=feeds)


def attention_shape(c: ModelConfig, index: int) -> tuple[int, int, int]:
    """A layer's numbers of heads and of KV heads, and their size."""
    overrides = {int(layer): each for layer, each in c.get("per_layer_config", {}).items()}
    layer = ModelConfig(c.to_dict() | overrides.get(index, {}))
    return layer.num_attention_heads, layer.num_key_value_heads, layer.head_dim


class SelfAttention(nn.Module):
    """Attention with normed queries, keys and values. Its scores are not scaled."""

    def __init__(self, c: ModelConfig, index: int, rotary: Rotary, *, shared_kv: bool) -> None:
        super().__init__()
        shape, bias = attention_shape(c, index), c.attention_bias
        k_eq_v = c.attention_k_eq_v and not window(c, index)
        parts = ("q_proj", "k_proj") if k_eq_v else ("q_proj", "k_proj", "v_proj")
        self.qkv_proj = QKVLinear(c.hidden_size, *shape, parts=parts, bias=bias)
        self.q_norm, self.k_norm = rms_norm(c, shape[2]), rms_norm(c, shape[2])
        self.head_norms = NormPair(self.q_norm, self.k_norm)
        self.v_norm = RMSNorm(shape[2], c.rms_norm_eps, weighted=False)
        self.attn = Attention(
            *shape, rotary=rotary, scale=1.0, window=window(c, index), shared_kv=shared_kv
        )
        self.o_proj = OutputLinear(*shape, c.hidden_size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, *rest = self.qkv_proj(x)
        # With attention_k_eq_v, v is k before its norm and rope. They differ, so both are cached.
        v = rest[0] if rest else k
        return self.o_proj(self.attn(*self.head_norms(q, k), self.v_norm(v)[0], batch))


class QueryOnlyAttention(nn.Module):
    """Attention over the keys and values that the layer `source` has cached."""

    def __init__(self, c: ModelConfig, index: int, source: Attention) -> None:
        super().__init__()
        shape, bias = attention_shape(c, index), c.attention_bias
        self.qkv_proj = QKVLinear(c.hidden_size, *shape, parts=("q_proj",), bias=bias)
        self.q_norm = rms_norm(c, shape[2])
        self.attn = SharedKVAttention(source)
        self.o_proj = OutputLinear(*shape, c.hidden_size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        (q,) = self.qkv_proj(x)
        return self.o_proj(self.attn(self.q_norm(q)[0], batch))


class ScaledRouter(nn.Module):
    """A router with a norm of its own, and a learnt factor on each expert's weight."""

    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(c.hidden_size, c.rms_norm_eps, weighted=False)
        self.scale = nn.Parameter(torch.empty(c.hidden_size))
        self.proj = Router(c.hidden_size, c.num_experts, c.top_k_experts, norm=1)
        self.per_expert_scale = nn.Parameter(torch.empty(c.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = self.proj(self.norm(x)[0] * self.scale * x.shape[-1] ** -0.5)
        return ids, weights * self.per_expert_scale[ids]


class Block(nn.Module):
    """Gemma 3's block, then optional experts and a per-layer input, and a scale on the result."""

    def __init__(self, c: ModelConfig, index: int, attention: nn.Module) -> None:
        super().__init__()
        hidden, act = c.hidden_size, c.hidden_activation
        double_wide = c.use_double_wide_mlp and isinstance(attention, QueryOnlyAttention)
        self.index, self.self_attn = index, attention
        self.mlp = GatedMLP(hidden, c.intermediate_size * (2 if double_wide else 1), act)
        self.input_layernorm = rms_norm(c, hidden, feeds=attention)
        self.post_attention_layernorm = rms_norm(c, hidden)
        self.pre_feedforward_layernorm = rms_norm(c, hidden, feeds=self.mlp)
        self.post_feedforward_layernorm = rms_norm(c, hidden)
        self.layer_scalar = nn.Parameter(torch.empty(1))
        self.multiply = Gate("identity", hidden, per="tensor")

        self.has_experts = c.get("enable_moe_block", False)
        if self.has_experts:
            self.router = ScaledRouter(c)
            self.experts = Experts(
                hidden,
                c.moe_intermediate_size,
                c.num_experts,
                c.top_k_experts,
                activation=act,
                stacked=StackedLayout(),
            )
            self.pre_feedforward_layernorm_2 = rms_norm(c, hidden, feeds=self.experts)
            self.post_feedforward_layernorm_1 = rms_norm(c, hidden)
            self.post_feedforward_layernorm_2 = rms_norm(c, hidden)

        if width := c.get("hidden_size_per_layer_input"):
            self.per_layer_input_gate = Linear(hidden, width)
            self.gate = Gate(act, width)
            self.per_layer_projection = Linear(width, hidden)
            self.post_per_layer_input_norm = rms_norm(c, hidden)
            stream = Handoff((hidden,))
            self.hands_on = (stream, stream, Handoff((c.num_hidden_layers, width)))

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, *per_layer_inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """`per_layer_inputs` is one tensor [tokens, layers, width], if the model has them."""
        x, residual = self.input_layernorm(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, batch))[0]
        x, residual = self.pre_feedforward_layernorm(x, residual)
        x = self.feed_forward(x, residual)
        for inputs in per_layer_inputs:
            residual = x + residual
            x = self.gate(inputs[:, self.index], self.per_layer_input_gate(residual))
            x = self.post_per_layer_input_norm(self.per_layer_projection(x))[0]
        # The scalar applies to x + residual. The next norm adds those, so each is scaled here.
        scalar = self.layer_scalar.view(1, 1)
        return self.multiply(x, scalar), self.multiply(residual, scalar), *per_layer_inputs

    def feed_forward(self, normed: Tensor, residual: Tensor) -> Tensor:
        dense = self.mlp(normed)
        if not self.has_experts:
            return self.post_feedforward_layernorm(dense)[0]
        routed = self.experts(self.pre_feedforward_layernorm_2(residual)[0], self.router(residual))
        dense = self.post_feedforward_layernorm_1(dense)[0]
        routed = self.post_feedforward_layernorm_2(routed)[0]
        return self.post_feedforward_layernorm(dense, routed)[0]  # the norm of their sum


class PerLayerInputDecoder(Decoder):
    """A decoder that gives each block an input of its own, made from the token alone."""

    def __init__(self, c: ModelConfig, embedding: Embedding, blocks: list[Block]) -> None:
        super().__init__(embedding, blocks, rms_norm(c, c.hidden_size))
        if c.vocab_size_per_layer_input < c.vocab_size:
            raise StartupError(
                f"The config has per-layer embeddings for {c.vocab_size_per_layer_input} of the "
                f"{c.vocab_size} tokens, and every token needs one. Use the original checkpoint."
            )
        self.pad_token = c.get("pad_token_id", 0)
        layers, width = self.shape = c.num_hidden_layers, c.hidden_size_per_layer_input
        self.embed_tokens_per_layer = Embedding(
            c.vocab_size_per_layer_input, layers * width, scale=width**0.5
        )
        self.per_layer_model_projection = Linear(c.hidden_size, layers * width)
        self.per_layer_projection_norm = rms_norm(c, width)

    def forward(self, batch: Batch) -> Tensor:
        x, ids = batch.with_images(self.embed_tokens(batch.token_ids)), batch.token_ids
        if batch.images:  # their tokens take the per-layer embeddings of padding
            ids = ids.index_fill(0, batch.images.indices, self.pad_token)
        looked_up = self.embed_tokens_per_layer(ids).unflatten(1, self.shape)
        projected = self.per_layer_model_projection(x) * x.shape[-1] ** -0.5
        projected = self.per_layer_projection_norm(projected.unflatten(1, self.shape))[0]
        x, residual = self.layers(x, None, batch, (projected + looked_up) * 2**-0.5)[:2]
        return self.norm(x, residual)[0]


class Gemma4(Gemma3):
    """The decoder of every size of Gemma 4."""

    def decoder(self, c: ModelConfig, embedding: Embedding) -> Decoder:
        blocks = [Block(c, index, each) for index, each in enumerate(self.attention_layers(c))]
        if c.get("hidden_size_per_layer_input"):
            return PerLayerInputDecoder(c, embedding, blocks)
        return Decoder(embedding, blocks, rms_norm(c, c.hidden_size))

    def attention_layers(self, c: ModelConfig) -> list[nn.Module]:
        """Each of the last `num_kv_shared_layers` reads the last cache of its own layer type."""
        types, first_reader = c.layer_types, c.num_hidden_layers - c.num_kv_shared_layers
        last_owner = {t: index for index, t in enumerate(types[: max(first_reader, 0)])}
        if last_owner.keys() != set(types):
            raise StartupError(
                f"With num_kv_shared_layers = {c.num_kv_shared_layers}, some layers have no "
                "earlier layer of their type whose keys and values they could read. Lower it."
            )
        rotaries = {
            t: Rotary(attention_shape(c, index)[2], c.rope_parameters[t])
            for t, index in last_owner.items()
        }
        sources = {last_owner[t] for t in types[first_reader:]}
        owners = [
            SelfAttention(c, index, rotaries[t], shared_kv=index in sources)
            for index, t in enumerate(types[:first_reader])
        ]
        readers = range(first_reader, len(types))
        # Some checkpoints keep key and value weights for these layers all the same.
        self.unused_tensors += tuple(f"*.layers.{index}.self_attn.[kv]_*" for index in readers)
        return [
            *owners,
            *(QueryOnlyAttention(c, i, owners[last_owner[types[i]]].attn) for i in readers),
        ]
