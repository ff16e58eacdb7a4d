"""The V4 that `core selftest` serves."""

from core.testing import ModelCase

# A layer of each kind, with the real head sizes, window and ratios.
_V4 = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 24,
    "num_hash_layers": 1,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}
_DISTRIBUTIONS = {
    "*.tid2eid": (0, 8),
    "*.sinks": (3, 1),
    "*.position_bias": (0, 1),
    "*fn": (0, 1 / 32),
    "*scale": (1, 0.3),
    "*.o_a_proj.weight": (0, 1 / 16),
}

CASES = (ModelCase("deepseek-v4", "deepseek_v4", _V4, distributions=_DISTRIBUTIONS),)
