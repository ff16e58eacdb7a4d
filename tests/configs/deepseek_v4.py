"""DeepSeek V4, in the keys that DeepSeek publishes. The last ratio is the MTP layer's."""

from tests.configs.deepseek import BLOCK_FP8

FLASH = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "dtype": "bfloat16",
    "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
    "expert_dtype": "fp4",
    "vocab_size": 129280,
    "max_position_embeddings": 16 * 65536,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "hidden_size": 4096,
    "hc_mult": 4,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
}
PRO = FLASH | {
    "num_hidden_layers": 61,
    "compress_ratios": [128, *[128, 4] * 30, 0],
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
}

SHAPES = {"deepseek-v4-flash": FLASH, "deepseek-v4-pro": PRO}
