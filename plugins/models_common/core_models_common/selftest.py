"""The models of this plugin that `core selftest` serves and times."""

from core.testing import ModelCase

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_parameters": _LLAMA3_ROPE,
}
# A real model's head size, and widths that two ranks can split at whole blocks of 128.
_NARROW = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}

# The families below keep their real head sizes, and have one layer or more of each type.
_WINDOW, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GPT_OSS = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "head_dim": 64,
    "layer_types": [_WINDOW, _FULL],
    "sliding_window": 24,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}
_QWEN_HYBRID = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "head_dim": 256,
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_HYBRID_MOE = _QWEN_HYBRID | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_GEMMA = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "head_dim": 256,
    "layer_types": [_WINDOW, _FULL],
    "sliding_window": 24,
}
_GEMMA4_MOE = _GEMMA | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
    "final_logit_softcapping": 30.0,
}
_GEMMA4_SHARED_KV = _GEMMA | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 5,
    "layer_types": [_WINDOW, _WINDOW, _FULL, _WINDOW, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 301,
    "final_logit_softcapping": 30.0,
}
_NEMOTRON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "head_dim": 128,
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "ME*M-",
    "mamba_num_heads": 4,
    "n_groups": 2,
    "time_step_min": 1e-9,  # transformers 5.17 clamps step sizes to this, and later versions do not
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
_MINIMAX_M2 = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 6,
    "head_dim": 128,
    "rotary_dim": 64,
    "partial_rotary_factor": 0.5,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
}
_MINIMAX_M3 = _MINIMAX_M2 | {
    "num_hidden_layers": 3,
    "layer_types": [_FULL, *["minimax_m3_sparse"] * 2],  # transformers 5.17 knows no other name
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "dense_intermediate_size": 192,
    "shared_intermediate_size": 64,
    "swiglu_limit": 1.5,  # so that the clamp is reached
    "index_n_heads": 2,
    "index_block_size": 16,
    "index_topk_blocks": 3,
}

# Means and standard deviations that give each of these tensors an effect like a trained one's.
_GPT_OSS_TENSORS = {
    "*.sinks": (2, 2),
    "*.gate_up_proj_bias": (0, 5),  # so that the activation's clamp at 7 is reached
    "*.down_proj": (0, 0.02),
}
_QWEN_TENSORS = {
    "*.A_log": (-3.5, 1.5),  # so that states last for tens of tokens
    "*.linear_attn.norm.weight": (1, 0.15),
    "*norm.weight": (0, 0.15),  # these multiply by 1 + weight
}
_GEMMA_TENSORS = {"*.embed_tokens.weight": (0, 0.05)}  # or the tied head repeats each token
_GEMMA3_TENSORS = _GEMMA_TENSORS | {"*norm.weight": (0, 0.15)}
_GEMMA4_TENSORS = _GEMMA_TENSORS | {
    "*.k_norm.weight": (0.1, 0.02),  # in place of a softmax scale
    "*.layer_scalar": (0.8, 0.15),
    "*.router.scale": (8, 2),
    "*.per_expert_scale": (1, 0.3),
}
_MINIMAX_M3_TENSORS = {"*norm.weight": (0, 0.15)}
_NEMOTRON_TENSORS = {"*.A_log": (-3.5, 1.5), "*.D": (1, 0.3), "*.down_proj*": (0, 0.03)}

CASES = (
    ModelCase("llama", "llama", _NARROW, role="formats"),
    ModelCase("Llama-3.1-8B", "llama", _LLAMA_8B, role="timing"),
    ModelCase("bert", "bert", {"hidden_size": 256, "intermediate_size": 512}, role="embedding"),
    ModelCase("cohere", "cohere", {"hidden_size": 256, "use_qk_norm": True, "logit_scale": 0.5}),
    ModelCase("gpt2", "gpt2", {"n_embd": 256}),
    ModelCase("mistral", "mistral", _NARROW | {"sliding_window": 24}),
    ModelCase("mixtral", "mixtral", _NARROW | {"num_local_experts": 4}),
    ModelCase("qwen3-moe", "qwen3_moe", _NARROW | _EXPERTS),
    ModelCase("gpt-oss", "gpt_oss", _GPT_OSS, distributions=_GPT_OSS_TENSORS),
    ModelCase("qwen3-next", "qwen3_next", _QWEN_HYBRID_MOE, distributions=_QWEN_TENSORS),
    ModelCase("qwen3.5", "qwen3_5_text", _QWEN_HYBRID, distributions=_QWEN_TENSORS),
    ModelCase("qwen3.5-moe", "qwen3_5_moe_text", _QWEN_HYBRID_MOE, distributions=_QWEN_TENSORS),
    ModelCase("gemma3", "gemma3_text", _GEMMA, distributions=_GEMMA3_TENSORS),
    ModelCase("gemma4-moe", "gemma4_text", _GEMMA4_MOE, distributions=_GEMMA4_TENSORS),
    ModelCase("gemma4-shared-kv", "gemma4_text", _GEMMA4_SHARED_KV, distributions=_GEMMA4_TENSORS),
    ModelCase("nemotron3", "nemotron_h", _NEMOTRON, distributions=_NEMOTRON_TENSORS),
    ModelCase("minimax-m2", "minimax_m2", _MINIMAX_M2),
    ModelCase("minimax-m3", "minimax_m3_vl_text", _MINIMAX_M3, distributions=_MINIMAX_M3_TENSORS),
)
