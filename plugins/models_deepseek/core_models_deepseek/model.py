"""The DeepSeek decoders: latent attention, and experts after the first few layers."""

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
from core_models_deepseek.moe import MoE, router
from core_models_deepseek.mtp import MTPLayer


class DeepseekV2(Model):
    """The decoder of DeepSeek V2 and V2-Lite, on which the later versions build."""

    routing = ("softmax", "greedy")
    """The defaults of `scoring_func` and `topk_method`."""
    has_indexer = False
    interleaved_index_rope = False
    """The default of `indexer_rope_interleave`. A wrong one shows only beyond the top-k."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.config = config
        hidden, eps, layers = config.hidden_size, config.rms_norm_eps, config.num_hidden_layers
        rope = (config.qk_rope_head_dim, config.rope_parameters)
        self.rotary = Rotary(*rope, interleaved=config.get("rope_interleave", True))
        interleaved = config.get("indexer_rope_interleave", self.interleaved_index_rope)
        self.index_rotary = Rotary(*rope, interleaved=interleaved) if self.has_indexer else None
        embedding = Embedding(config.vocab_size, hidden)
        self.model = Decoder(embedding, map(self._block, range(layers)), RMSNorm(hidden, eps))
        tied_to = embedding if config.tie_word_embeddings else None
        self.lm_head = LMHead(hidden, config.vocab_size, tied_to=tied_to)
        mtp_layers = range(layers, layers + config.get("num_nextn_predict_layers", 0))
        self.unused_tensors += tuple(f"model.layers.{index}.*" for index in mtp_layers)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def add_mtp(self) -> nn.Module | None:
        if not self.config.get("num_nextn_predict_layers"):
            return None
        mlp = self._mlp(self.model.layers.depth)
        layer = MTPLayer(self.config, self._attention(), mlp, self.model.embed_tokens)
        self.model.layers.append(layer)
        return layer

    def _block(self, index: int) -> nn.Module:
        c = self.config
        return Block(c.hidden_size, c.rms_norm_eps, self._attention(), self._mlp(index))

    def _attention(self) -> nn.Module:
        return SelfAttention(self.config, self.rotary, self.index_rotary)

    def _mlp(self, index: int) -> nn.Module:
        c = self.config
        routed = index >= c.first_k_dense_replace and index % c.get("moe_layer_freq", 1) == 0
        if index < len(types := c.get("mlp_layer_types", ())):
            routed = types[index] == "sparse"
        if routed and c.get("n_routed_experts"):
            return MoE(c, router(c, *self.routing))
        return GatedMLP(c.hidden_size, c.intermediate_size, c.hidden_act)


class DeepseekV3(DeepseekV2):
    """The decoder of V3, R1 and Kimi K2, which route by sigmoid scores with a correction bias."""

    routing = ("sigmoid", "noaux_tc")


class DeepseekV32(DeepseekV3):
    """The decoder of V3.2, in which an indexer makes attention sparse."""

    has_indexer = True
