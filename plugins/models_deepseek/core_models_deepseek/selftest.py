"""The models of this plugin that `core selftest` serves."""

from core.testing import ModelCase

# The heads are those of one of R1's eight ranks, since vendors' kernels take no other sizes.
_V3 = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 48}
_ONE_GROUP = {"n_group": 1, "num_attention_heads": 8, "num_key_value_heads": 8}
_KIMI_K2 = _V3 | _ONE_GROUP | {"n_routed_experts": 12}  # which, like 384, is no power of two
_GLM = (
    _V3
    | _INDEXER
    | _ONE_GROUP
    | {
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "num_hidden_layers": 3,
        "indexer_types": ["full", "full", "shared"],
    }
)

CASES = (
    ModelCase("deepseek-v3", "deepseek_v3", _V3, role="formats"),
    ModelCase("deepseek-v3.2", "deepseek_v32", _V3 | _INDEXER),
    ModelCase("glm-5.2", "glm_moe_dsa", _GLM),
    ModelCase("kimi-k2", "deepseek_v3", _KIMI_K2),
)
