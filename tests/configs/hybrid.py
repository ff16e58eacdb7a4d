"""Models that mix full attention with windows or recurrent layers.

Their seeded checkpoints are narrowed from these shapes, so the keys that decide the mathematics are
here too, spelt as the hub spells them.
"""

WINDOW, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _decoder(layers, width, heads, kv_heads, head_dim, vocabulary, context=262_144):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "dtype": "bfloat16",
    }


def _layer_types(layers, usual, period):
    return [usual if (index + 1) % period else FULL for index in range(layers)]


def _wrapped(name, model_type, text, tied):
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": text | {"model_type": f"{model_type}_text"},
    }


def _gpt_oss(layers, experts):
    yarn = {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    shape = _decoder(layers, 2880, 64, 8, 64, 201_088, 131_072)
    del shape["dtype"]  # the hub's configs name none
    return shape | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "layer_types": _layer_types(layers, WINDOW, 2),
        "sliding_window": 128,
        "intermediate_size": 2880,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "rope_theta": 150_000,
        "rope_scaling": {"rope_type": "yarn", **yarn},
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                *(f"model.layers.*.{each}" for each in ("self_attn", "mlp.router")),
                *("model.embed_tokens", "lm_head"),
            ],
        },
    }


def _qwen_experts(count, top_k, width):
    return {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }


def _qwen3_5(layers, width, heads, kv_heads, value_heads, mlp):
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    text = _decoder(layers, width, heads, kv_heads, 256, 248_320) | {
        "layer_types": _layer_types(layers, LINEAR, 4),
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    names = ("Qwen3_5Moe", "qwen3_5_moe") if "num_experts" in mlp else ("Qwen3_5", "qwen3_5")
    return _wrapped(*names, text | mlp, tied=False)


def _gemma4(decoder, period, **rest):
    text = decoder | {
        "layer_types": _layer_types(decoder["num_hidden_layers"], WINDOW, period),
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {
            WINDOW: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    }
    return _wrapped("Gemma4", "gemma4", text | rest, tied=True)


_LARGE_GEMMA4 = {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_GEMMA3_27B = _decoder(62, 5376, 32, 16, 128, 262_208, 131_072) | {
    "intermediate_size": 21_504,
    "sliding_window": 1024,
    "query_pre_attn_scalar": 168,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}

SHAPES = {
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "qwen3-next-80b-a3b": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        **_decoder(48, 2048, 16, 2, 256, 151_936),
        **_qwen_experts(512, 10, 512),
        "linear_num_value_heads": 32,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10_000_000,
    },
    "qwen3.5-27b": _qwen3_5(64, 5120, 24, 4, 48, {"intermediate_size": 17_408}),
    "qwen3.5-35b-a3b": _qwen3_5(40, 2048, 16, 2, 32, _qwen_experts(256, 8, 512)),
    "qwen3.5-397b-a17b": _qwen3_5(60, 4096, 32, 2, 64, _qwen_experts(512, 10, 1024)),
    "gemma-3-27b": _wrapped("Gemma3", "gemma3", _GEMMA3_27B, tied=True),
    "gemma-4-e2b": _gemma4(
        _decoder(35, 1536, 8, 1, 256, 262_144, 131_072),
        period=5,
        intermediate_size=6144,
        sliding_window=512,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=256,
    ),
    "gemma-4-26b-a4b": _gemma4(
        _decoder(30, 2816, 16, 8, 256, 262_144) | _LARGE_GEMMA4,
        period=6,
        intermediate_size=2112,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-31b": _gemma4(
        _decoder(60, 5376, 32, 16, 256, 262_144) | _LARGE_GEMMA4,
        period=6,
        intermediate_size=21_504,
        num_global_key_value_heads=4,
    ),
    "nemotron-3-nano-30b-a3b": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        **_decoder(52, 2688, 32, 2, 128, 131_072),
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME",
        "mamba_num_heads": 64,
        "n_groups": 8,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "rope_theta": 10_000,  # which the model does not use
    },
}
