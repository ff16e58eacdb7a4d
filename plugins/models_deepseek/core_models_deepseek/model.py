from torch import Tensor, nn

from core.layers import (
    Batch,
    Block,
    Decoder,
    Embedding,
    GatedMLP,
    LMHead,
    Model,
    ModelConfig,
    RMSNorm,
    Rotary,
)
from core_models_deepseek.attention import SelfAttention
from core_models_deepseek.mixture import Mixture, router
from core_models_deepseek.mtp import MTPLayer


class DeepseekV2(Model):
    routing = ("softmax", "greedy")
    """For a config that does not say."""
    sparse = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.config = config
        hidden, eps, depth = config.hidden_size, config.rms_norm_eps, config.num_hidden_layers
        rope = (config.qk_rope_head_dim, config.rope_parameters)
        self.rotary = Rotary(*rope, interleaved=config.get("rope_interleave", True))
        self.index_rotary = Rotary(*rope) if self.sparse else None  # which pairs by halves
        embedding = Embedding(config.vocab_size, hidden)
        blocks = (Block(hidden, eps, self._attention(), self._mlp(i)) for i in range(depth))
        self.model = Decoder(embedding, blocks, RMSNorm(hidden, eps))
        tied_to = embedding if config.tie_word_embeddings else None
        self.lm_head = LMHead(hidden, config.vocab_size, tied_to=tied_to)
        extra = range(depth, depth + config.get("num_nextn_predict_layers", 0))
        self.unused_tensors += tuple(f"model.layers.{index}.*" for index in extra)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def add_mtp(self) -> nn.Module | None:
        if not self.config.get("num_nextn_predict_layers"):
            return None
        mlp = self._mlp(self.model.layers.depth)
        layer = MTPLayer(self.config, self._attention(), mlp, self.model.embed_tokens)
        self.model.layers.append(layer)
        return layer

    def _attention(self) -> nn.Module:
        return SelfAttention(self.config, self.rotary, self.index_rotary)

    def _mlp(self, depth: int) -> nn.Module:
        c = self.config
        sparse = depth >= c.first_k_dense_replace and depth % c.get("moe_layer_freq", 1) == 0
        if depth < len(kinds := c.get("mlp_layer_types", ())):
            sparse = kinds[depth] == "sparse"
        if sparse and c.get("n_routed_experts"):
            return Mixture(c, router(c, *self.routing))
        return GatedMLP(c.hidden_size, c.intermediate_size, c.hidden_act)


class DeepseekV3(DeepseekV2):
    """And R1."""

    routing = ("sigmoid", "noaux_tc")


class DeepseekV32(DeepseekV3):
    sparse = True
