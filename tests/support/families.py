"""Every family as a small config: a model type, and what differs from `checkpoints.write`'s."""

from core_models_common.selftest import CASES
from tests.configs import SHAPES
from tests.support import deepseek_v4

LIMIT = 2e-4
"""For fp32 logprobs against transformers'. The documented limit is ten times this."""

STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
YARN = {"rope_type": "yarn", **STRETCHED}

DEEPSEEK = {
    "num_key_value_heads": 4,
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
V2_LITE = DEEPSEEK | {
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "routed_scaling_factor": 1.0,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
GLM = DEEPSEEK | {
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": None,
    "v_head_dim": 32,
    "index_n_heads": 32,
    "index_head_dim": 24,
    "index_topk": 48,
}
SHARED_INDEXERS = {"num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "shared"]}
KIMI_K2 = DEEPSEEK | {
    "n_routed_experts": 12,
    "n_group": 1,
    "topk_group": 1,
    "rope_theta": 50_000.0,
    "rope_scaling": DEEPSEEK["rope_scaling"]
    | {"factor": 2.0, "original_max_position_embeddings": 256, "beta_fast": 1.0, "beta_slow": 1.0},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
DBRX = {
    "d_model": 96,
    "n_heads": 4,
    "n_layers": 2,
    "max_seq_len": 512,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 500.0},
    "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}

# Each is a case of `core selftest`, beside the real model whose config it narrows.
HYBRIDS = {
    "gpt-oss": "gpt-oss-20b",
    "qwen3-next": "qwen3-next-80b-a3b",
    "qwen3.5": "qwen3.5-27b",
    "qwen3.5-moe": "qwen3.5-35b-a3b",
    "gemma3": "gemma-3-27b",
    "gemma4-moe": "gemma-4-26b-a4b",
    "gemma4-shared-kv": "gemma-4-e2b",
    "nemotron3": "nemotron-3-nano-30b-a3b",
}
_SMALL = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 301,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "eos_token_id": 2,
}


def narrowed(family, **changes):
    """The real decoder's config, with the sizes of the family's selftest case."""
    real = SHAPES[HYBRIDS[family]]
    model_type, sizes = selftest_case(family)
    config = real.get("text_config", real) | _SMALL | sizes | changes
    for key in ("architectures", "model_type", "dtype", "quantization_config"):
        config.pop(key, None)
    return model_type, config


def selftest_case(name):
    (case,) = (each for each in CASES if each.name == name)
    return case.model_type, {**case.config, "distributions": case.distributions}


FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 32},
    ),
    "llama3-rope": ("llama", {"rope_scaling": LLAMA3}),
    "yarn": ("llama", {"rope_scaling": YARN}),
    "yarn-tuned": (
        "llama",
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}},
    ),
    "linear-rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "gpt2": ("gpt2", {}),
    "gpt2-variant": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": 50},
    ),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "cohere-qk-norm": ("cohere", {"use_qk_norm": True, "logit_scale": 0.5}),
    "mistral": ("mistral", {"sliding_window": 50}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "dbrx": ("dbrx", DBRX),
    "qwen2": ("qwen2", SLIDING),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "deepseek-v2-lite": ("deepseek_v2", V2_LITE),
    "deepseek-v2": ("deepseek_v2", DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "deepseek-v3.2": (
        "deepseek_v32",
        DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 24, "index_topk": 48},
    ),
    "deepseek-v4": (
        "deepseek_v4",
        deepseek_v4.SMALL | {"distributions": deepseek_v4.DISTRIBUTIONS},
    ),
    "glm-5": ("glm_moe_dsa", GLM),
    "glm-5.2": ("glm_moe_dsa", GLM | SHARED_INDEXERS),
    "kimi-k2": ("deepseek_v3", KIMI_K2),
    **{family: selftest_case(family) for family in ("minimax-m2", "minimax-m3")},
    **{family: narrowed(family) for family in HYBRIDS},
    "qwen3-next-mixed": narrowed("qwen3-next", mlp_only_layers=[1], norm_topk_prob=False),
    "qwen3.5-tied": narrowed("qwen3.5", tie_word_embeddings=True, attention_bias=True),
    "gemma4-unified": ("gemma4_unified_text", narrowed("gemma4-moe", enable_moe_block=False)[1]),
    "nemotron3-latent": narrowed(
        "nemotron3", moe_latent_size=64, n_group=2, use_bias=True, mlp_bias=True
    ),
}
