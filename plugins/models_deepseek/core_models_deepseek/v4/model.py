"""The decoder of DeepSeek V4."""

from collections.abc import Iterable

from torch import Tensor, nn

from core.errors import StartupError
from core.layers import Batch, Embedding, LMHead, Model, ModelConfig, Rotary, Stack
from core_models_deepseek.v4.attention import SelfAttention
from core_models_deepseek.v4.block import Block, connection
from core_models_deepseek.v4.mtp import MTPLayer, with_streams

_WINDOW_ONLY, _SPARSE = "sliding_attention", "compressed_sparse_attention"


def _check(config: ModelConfig) -> None:
    """Refuse a config that asks for anything that no release of V4 has."""
    c = config
    obstacles = {
        f"scoring_func {c.scoring_func!r}": c.scoring_func
        not in ("sqrtsoftplus", "sigmoid", "softmax"),
        f"hidden_act {c.hidden_act!r}": c.hidden_act != "silu",
        f"n_shared_experts {c.n_shared_experts}": c.n_shared_experts != 1,
        "mlp_bias": c.mlp_bias,
        f"swiglu_limit {c.swiglu_limit}": c.swiglu_limit <= 0,
        f"hc_sinkhorn_iters {c.hc_sinkhorn_iters}": c.hc_sinkhorn_iters < 1,
        f"o_groups {c.o_groups}, which does not divide the heads": c.num_attention_heads
        % c.o_groups,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise StartupError(
            f"DeepSeek V4 is not supported with {'; '.join(found)}. Use the checkpoint's own "
            "config.json, without overriding these."
        )


class _Body(nn.Module):
    """The model below its LM head."""

    def __init__(self, config: ModelConfig, blocks: Iterable[Block]) -> None:
        super().__init__()
        self.embed = Embedding(config.vocab_size, config.hidden_size)
        self.layers = Stack(blocks, config.hidden_size)
        self.hc_head = connection(config, "norm")
        self.mtp = nn.ModuleList()

    def forward(self, batch: Batch) -> Tensor:
        state = self.layers.run(self.embed(batch.token_ids), None, batch)
        normed, streams, _ = self.hc_head(*state)
        return with_streams(normed, streams) if self.mtp else normed


class DeepseekV4(Model):
    """A decoder with compressed attention, several residual streams, and experts in every layer."""

    other_names = (
        # DeepSeek's names, where Core's layers have others.
        (r"^lm_head\b", "head"),
        (r"\.e_score_correction_bias$", ".bias"),
        (r"\.shared_experts\.gate_proj\b", ".shared_experts.w1"),
        (r"\.shared_experts\.up_proj\b", ".shared_experts.w3"),
        (r"\.shared_experts\.down_proj\b", ".shared_experts.w2"),
        # What transformers saves in place of DeepSeek's.
        (r"^model\.embed\b", "model.embed_tokens"),
        (r"^model\.hc_head_", "model.hc_head.hc_"),
        (r"\.attn\.kv_norm\.", ".attn.norm."),
        # What transformers calls the modules in memory, and so what a LoRA adapter calls them.
        (r"\.attn\.wq_([ab])$", r".self_attn.q_\1_proj"),
        (r"\.attn\.wo_b$", ".self_attn.o_b_proj"),
        (r"\.attn\.(compressor\.|)w(kv|gate)$", r".self_attn.\1\2_proj"),
        (r"\.attn\.indexer\.compressor\.w(kv|gate)$", r".self_attn.compressor.indexer.\1_proj"),
        (r"\.attn\.indexer\.wq_b$", ".self_attn.compressor.indexer.q_b_proj"),
        (r"\.attn\.indexer\.weights_proj$", ".self_attn.compressor.indexer.scorer.weights_proj"),
        (r"\.ffn\.(gate|\w*experts\.\w+_proj)$", r".mlp.\1"),
    )
    unused_tensors = ("model.mtp.*",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        _check(config)
        self.config = config
        self.rotary, self.compressed_rotary = (
            Rotary(config.head_dim, config.rope_parameters[kind], interleaved=True)
            for kind in ("main", "compress")
        )
        kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
        blocks = (Block(config, self._attention(kind), mlp == "hash_moe") for kind, mlp in kinds)
        self.model = _Body(config, blocks)
        tied_to = self.model.embed if config.tie_word_embeddings else None
        self.lm_head = LMHead(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def _attention(self, kind: str) -> SelfAttention:
        if kind == _WINDOW_ONLY:
            return SelfAttention(self.config, self.rotary, ratio=0, sparse=False)
        ratio = self.config.compress_rates[kind]
        return SelfAttention(self.config, self.compressed_rotary, ratio, sparse=kind == _SPARSE)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden[:, : self.config.hidden_size])

    def add_mtp(self) -> nn.Module | None:
        if not self.config.get("num_nextn_predict_layers"):
            return None
        layer = MTPLayer(self.config, self._attention(_WINDOW_ONLY), self.model.embed)
        self.model.mtp.append(layer)
        return layer
