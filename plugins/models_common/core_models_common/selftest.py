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

CASES = (
    ModelCase("llama", "llama", _NARROW, role="formats"),
    ModelCase("Llama-3.1-8B", "llama", _LLAMA_8B, role="timing"),
    ModelCase("cohere", "cohere", {"hidden_size": 256, "use_qk_norm": True, "logit_scale": 0.5}),
    ModelCase("gpt2", "gpt2", {"n_embd": 256}),
    ModelCase("mistral", "mistral", _NARROW | {"sliding_window": 24}),
    ModelCase("mixtral", "mixtral", _NARROW | {"num_local_experts": 4}),
    ModelCase("qwen3-moe", "qwen3_moe", _NARROW | _EXPERTS),
)
