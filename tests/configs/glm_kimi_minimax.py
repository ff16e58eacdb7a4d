"""GLM-5, Kimi K2 and MiniMax, with the keys spelt as their published configs spell them."""

from tests.configs.deepseek import BLOCK_FP8

GLM_5 = {
    "model_type": "glm_moe_dsa",
    "architectures": ["GlmMoeDsaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "indexer_rope_interleave": True,
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
}
GLM_5_2_FP8 = GLM_5 | {
    "quantization_config": BLOCK_FP8,
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8_000_000},
    "indexer_types": ["full" if i < 3 or i % 4 == 2 else "shared" for i in range(78)],
}

_KIMI_YARN = {
    "type": "yarn",
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_KIMI = {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "vocab_size": 163840,
    "rope_theta": 50_000.0,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 0,
    "hidden_size": 7168,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "intermediate_size": 18432,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
}
KIMI_K2 = _KIMI | {
    "torch_dtype": "bfloat16",
    "quantization_config": BLOCK_FP8,
    "max_position_embeddings": 32 * 4096,
    "rope_scaling": _KIMI_YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
KIMI_K2_5 = {
    "model_type": "kimi_k25",
    "architectures": ["KimiK25ForConditionalGeneration"],
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": _KIMI
    | {
        "max_position_embeddings": 64 * 4096,
        "rope_scaling": _KIMI_YARN | {"factor": 64.0},
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"experts": {"targets": ["Linear"], "weights": _INT4}},
            "ignore": ["lm_head", "re:.*(self_attn|shared_experts).*", r"re:.*mlp\.\w+_proj"],
        },
    },
}

_MINIMAX = {
    "vocab_size": 200064,
    "head_dim": 128,
    "rope_theta": 5_000_000,
    "rotary_dim": 64,
    "use_qk_norm": True,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
}
MINIMAX_M2 = _MINIMAX | {
    "model_type": "minimax_m2",
    "architectures": ["MiniMaxM2ForCausalLM"],
    "dtype": "bfloat16",
    "quantization_config": BLOCK_FP8 | {"fmt": "float8_e4m3fn"},
    "max_position_embeddings": 204800,
    "num_hidden_layers": 62,
    "hidden_size": 3072,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "qk_norm_type": "per_layer",
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 1536,
}
_AFTER_THREE = [int(layer >= 3) for layer in range(60)]
MINIMAX_M3 = {
    "model_type": "minimax_m3_vl",
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "dtype": "bfloat16",
    "text_config": _MINIMAX
    | {
        "max_position_embeddings": 1 << 20,
        "partial_rotary_factor": 0.5,
        "num_hidden_layers": 60,
        "hidden_size": 6144,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "qk_norm_type": "per_head",
        "hidden_act": "swigluoai",
        "moe_layer_freq": _AFTER_THREE,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "intermediate_size": 3072,
        "shared_intermediate_size": 3072,
        "dense_intermediate_size": 12288,
        "sparse_attention_config": {
            "sparse_attention_freq": _AFTER_THREE,
            "sparse_num_index_heads": 4,
            "sparse_index_dim": 128,
            "sparse_block_size": 128,
            "sparse_topk_blocks": 16,
            "sparse_local_block": 1,
            "sparse_init_block": 0,
        },
    },
}

SHAPES = {
    "glm-5": GLM_5,
    "glm-5.2-fp8": GLM_5_2_FP8,
    "kimi-k2": KIMI_K2,
    "kimi-k2.5": KIMI_K2_5,
    "minimax-m2.7": MINIMAX_M2,
    "minimax-m3": MINIMAX_M3,
}
