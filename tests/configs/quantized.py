"""Published 4-bit checkpoints. Exclusion lists are shortened to globs for the same layers."""

from tests.configs import dense, hybrid

_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
_FP8_LAYERS = ("*.self_attn", "*.in_proj_qkv", "*.in_proj_z", "*.out_proj")
_NVFP4_LAYERS = ("*.mlp.experts", "*.mlp.shared_expert", "lm_head")
_MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {name: {"quant_algo": "FP8"} for name in _FP8_LAYERS}
    | {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in _NVFP4_LAYERS},
    "ignore": ["mtp*"],
}
_QWEN3_235B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}
_INT4 = {"bits": 4, "group_size": 128}


def _quantized(shape, config):
    return shape | {"quantization_config": config}


SHAPES = {
    "qwen3-235b-a22b-nvfp4": _quantized(_QWEN3_235B, _NVFP4),
    "qwen3.6-35b-a3b-nvfp4": _quantized(hybrid.SHAPES["qwen3.5-35b-a3b"], _MIXED),
    "gemma-4-31b-nvfp4": _quantized(
        hybrid.SHAPES["gemma-4-31b"], _NVFP4 | {"ignore": ["lm_head", "*.self_attn*"]}
    ),
    "llama-3.1-8b-awq": _quantized(dense.SHAPES["llama-3.1-8b"], _INT4 | {"quant_method": "awq"}),
    "llama-3.1-8b-gptq": _quantized(
        dense.SHAPES["llama-3.1-8b"], _INT4 | {"quant_method": "gptq", "desc_act": True}
    ),
}
