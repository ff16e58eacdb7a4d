"""Each family's config.json, from the metadata and the tensors' shapes of a GGUF file."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gguf import ExpertGatingFuncType

from core_quant_int.gguf.file import GgufFile
from core_quant_int.gguf.hyperparameters import (
    Config,
    decoder_keys,
    depth,
    expert_keys,
    layer_types,
    named,
    rope_divisors,
    rope_parameters,
    routing_keys,
)


def _llama(file: GgufFile) -> Config:
    """Also Mistral and Mixtral. The converter drops Mistral's window, so attention is full."""
    config = decoder_keys(file)
    if "rope_freqs.weight" in file.tensors:
        # Llama 3's scaling is stored as its result, a divisor for each frequency.
        divisors = rope_divisors(file).tolist()
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": config["max_position_embeddings"],
        }
    if file.setting("expert_count", 0):
        experts = expert_keys(file, "num_local_experts")
        return config | experts | named("mixtral", "MixtralForCausalLM")
    return config | {"mlp_bias": file.has("ffn_down.bias")} | named("llama", "LlamaForCausalLM")


def _qwen(file: GgufFile, model_type: str, architecture: str) -> Config:
    return decoder_keys(file) | named(model_type, architecture)


def _qwen3_moe(file: GgufFile) -> Config:
    dense = [i for i in range(depth(file)) if f"blk.{i}.ffn_gate_inp.weight" not in file.tensors]
    return {
        **_qwen(file, "qwen3_moe", "Qwen3MoeForCausalLM"),
        **expert_keys(file, "num_experts"),
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "mlp_only_layers": dense,
        "norm_topk_prob": True,
    }


def _qwen3_5(file: GgufFile) -> Config:
    """Also Qwen3-Next, which the converter has rearranged into the same model as Qwen3.5's."""
    config, value_heads = decoder_keys(file), file.setting("ssm.time_step_rank")
    fraction = file.setting("rope.dimension_count") / config["head_dim"]
    period = file.setting("full_attention_interval", 4)
    config["rope_parameters"] |= {"partial_rotary_factor": fraction}
    config |= {
        "layer_types": layer_types(file, "attention.recurrent_layers", "linear_attention", period),
        "linear_conv_kernel_dim": file.setting("ssm.conv_kernel"),
        "linear_key_head_dim": file.setting("ssm.state_size"),
        "linear_value_head_dim": file.setting("ssm.inner_size") // value_heads,
        "linear_num_key_heads": file.setting("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": file.setting("nextn_predict_layers", 0),
    }
    if not file.setting("expert_count", 0):
        return config | named("qwen3_5_text", "Qwen3_5ForCausalLM")
    return {
        **config,
        **named("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
        **expert_keys(file, "num_experts"),
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.setting("expert_shared_feed_forward_length"),
    }


def _gemma(file: GgufFile) -> Config:
    window = file.setting("attention.sliding_window", None)
    pattern = ("attention.sliding_window_pattern", "sliding_attention", 6 if window else 1)
    local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10_000.0)}
    return decoder_keys(file) | {
        "sliding_window": window,
        "layer_types": layer_types(file, *pattern),
        "rope_parameters": {
            "full_attention": rope_parameters(file, 1e6),
            "sliding_attention": local,
        },
        "final_logit_softcapping": file.setting("final_logit_softcapping", 0) or None,
    }


def _gemma3(file: GgufFile) -> Config:
    config = _gemma(file)
    # The file does not have the scale of attention. Only the 27B, of 62 layers, departs from it.
    per_head = config["hidden_size"] // config["num_attention_heads"]
    scalar = per_head if config["num_hidden_layers"] == 62 else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar} | named("gemma3_text", "Gemma3ForCausalLM")


def _gemma4(file: GgufFile) -> Config:
    config, kv_heads = _gemma(file), file.setting("attention.head_count_kv")
    types, widths = config["layer_types"], np.atleast_1d(file.setting("feed_forward_length"))
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(types)
    full = [index for index, kind in enumerate(types) if kind == "full_attention"]
    config["rope_parameters"]["full_attention"] |= {
        "rope_type": "proportional",  # the pairs that do not rotate have a huge divisor
        "partial_rotary_factor": float((rope_divisors(file) == 1).mean()),
    }
    if file.setting("expert_count", 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": file.setting("expert_count"),
            "top_k_experts": file.setting("expert_used_count"),
            "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        }
    if per_layer := file.setting("embedding_length_per_layer_input", 0):
        config["vocab_size_per_layer_input"] = file.tensor("per_layer_token_embd.weight").shape[0]
    values = (f"blk.{full[0]}.{name}.weight" for name in ("attn_v", "attn_qkv"))
    return {
        **config,
        **named("gemma4_text", "Gemma4ForCausalLM"),
        "intermediate_size": int(widths.min()),
        "use_double_wide_mlp": bool(widths.min() < widths.max()),
        "head_dim": file.setting("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[types.index("sliding_attention")],
        "per_layer_config": {
            index: {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[index]}
            for index in full
        },
        "attention_k_eq_v": not any(name in file.tensors for name in values),
        "num_kv_shared_layers": file.setting("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": per_layer,
    }


def _gpt_oss(file: GgufFile) -> Config:
    config = decoder_keys(file)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # older files do not say
    return {
        **config,
        **named("gpt_oss", "GptOssForCausalLM"),
        **expert_keys(file, "num_local_experts"),
        "intermediate_size": file.setting("expert_feed_forward_length"),
        "sliding_window": file.setting("attention.sliding_window"),
        "layer_types": layer_types(
            file, "attention.sliding_window_pattern", "sliding_attention", 2
        ),
    }


def _deepseek(file: GgufFile) -> Config:
    """DeepSeek V2 to V3.2, Kimi K2 and GLM-5. Newer files have the heads' sizes under new keys."""
    config, rope = decoder_keys(file) | routing_keys(file), file.setting("rope.dimension_count")
    key, value = (
        file.setting(f"attention.{name}_length_mla", file.setting(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    corrected = file.has("exp_probs_b.bias")
    gating = file.setting("expert_gating_func", None)
    sigmoid = gating == ExpertGatingFuncType.SIGMOID if gating else corrected
    greedy = "group_limited_greedy" if config["topk_group"] < config["n_group"] else "greedy"
    del config["head_dim"]
    config |= {
        "num_key_value_heads": config["num_attention_heads"],
        "first_k_dense_replace": file.setting("leading_dense_block_count", 0),
        "q_lora_rank": file.setting("attention.q_lora_rank", None) or None,
        "kv_lora_rank": file.setting("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": key - rope,
        "v_head_dim": value,
        "scoring_func": "sigmoid" if sigmoid else "softmax",
        "topk_method": "noaux_tc" if corrected else greedy,
        "num_nextn_predict_layers": file.setting("nextn_predict_layers", 0),
    }
    if file.architecture == "deepseek2":
        version = 3 if corrected else 2
        return config | named(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM")
    return {
        **config,
        **named("deepseek_v32", "DeepseekV32ForCausalLM"),
        "index_n_heads": file.setting("attention.indexer.head_count"),
        "index_head_dim": file.setting("attention.indexer.key_length"),
        "index_topk": file.setting("attention.indexer.top_k"),
    }


def _glm(file: GgufFile) -> Config:
    config = _deepseek(file)
    # Older files do not say. From GLM-5.2, whose context is 1M, four layers share an indexer.
    sharing, layers = config["max_position_embeddings"] >= 1 << 20, range(depth(file))
    usual = [not sharing or index < 2 or index % 4 == 2 for index in layers]
    indexed = file.setting("attention.indexer.types", usual)
    return {
        **config,
        **named("glm_moe_dsa", "GlmMoeDsaForCausalLM"),
        "indexer_types": ["full" if indexed[index] else "shared" for index in layers],
    }


def _minimax_m2(file: GgufFile) -> Config:
    config, rotary = decoder_keys(file), file.setting("rope.dimension_count")
    config["rope_parameters"] |= {"partial_rotary_factor": rotary / config["head_dim"]}
    return {
        **config,
        **named("minimax_m2", "MiniMaxM2ForCausalLM"),
        **expert_keys(file, "num_local_experts"),
        "intermediate_size": file.setting("expert_feed_forward_length"),
        "rotary_dim": rotary,
    }


def _minimax_m3(file: GgufFile) -> Config:
    def by_layer(tensor: str, with_it: str, without: str) -> list[str]:
        names = (f"blk.{index}.{tensor}.weight" for index in range(depth(file)))
        return [with_it if name in file.tensors else without for name in names]

    config, mlps = _minimax_m2(file), by_layer("ffn_gate_inp", "sparse", "dense")
    for key, kind, tensor in (("dense", "dense", "ffn_up"), ("shared", "sparse", "ffn_up_shexp")):
        if kind in mlps:
            rows = file.tensor(f"blk.{mlps.index(kind)}.{tensor}.weight").rows
            config[f"{key}_intermediate_size"] = rows
    return {
        **config,
        **named("minimax_m3_vl_text", "MiniMaxM3VLForCausalLM"),
        # Newer transformers call it "indexed_attention", and accept this name too.
        "layer_types": by_layer("indexer.q_proj", "minimax_m3_sparse", "full_attention"),
        "mlp_layer_types": mlps,
        "routed_scaling_factor": file.setting("expert_weights_scale"),
        "index_n_heads": file.setting("attention.indexer.head_count"),
        "index_head_dim": file.setting("attention.indexer.key_length"),
        "index_topk_blocks": file.setting("attention.indexer.top_k"),
        "index_block_size": file.setting("attention.indexer.block_size"),
        "index_local_blocks": file.setting("attention.indexer.local_blocks"),
    }


def _nemotron_h(file: GgufFile) -> Config:
    config, heads = decoder_keys(file), file.setting("ssm.time_step_rank")
    kinds = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}
    types = [
        next((kinds[name] for name in kinds if f"blk.{i}.{name}.weight" in file.tensors), "mlp")
        for i in range(config.pop("num_hidden_layers"))
    ]
    if "moe" in types:
        config |= routing_keys(file) | {
            "moe_shared_expert_intermediate_size": file.setting(
                "expert_shared_feed_forward_length"
            ),
            "moe_latent_size": file.setting("moe_latent_size", None),
        }
    if "mlp" in types:  # beside experts, the metadata has only their width
        config["intermediate_size"] = file.tensor(f"blk.{types.index('mlp')}.ffn_up.weight").rows
    del config["rope_parameters"]
    mixer = file.tensor(f"blk.{types.index('linear_attention')}.ssm_out.weight")
    return {
        **config,
        **named("nemotron_h", "NemotronHForCausalLM"),
        "layers_block_type": types,
        "layer_norm_epsilon": config["rms_norm_eps"],
        "n_groups": file.setting("ssm.group_count"),
        "mamba_num_heads": heads,
        "mamba_head_dim": mixer.shape[1] // heads,
        "ssm_state_size": file.setting("ssm.state_size"),
        "conv_kernel": file.setting("ssm.conv_kernel"),
        "use_bias": file.has("ssm_in.bias"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "mlp_bias": file.has("ffn_up.bias") or file.has("ffn_up_shexp.bias"),
    }


def _cohere(file: GgufFile) -> Config:
    return {
        **decoder_keys(file),
        **named("cohere", "CohereForCausalLM"),
        "layer_norm_eps": file.setting("attention.layer_norm_epsilon"),
        "logit_scale": file.setting("logit_scale"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def _dbrx(file: GgufFile) -> Config:
    c = decoder_keys(file)
    return {
        **named("dbrx", "DbrxForCausalLM"),
        "d_model": c["hidden_size"],
        "n_heads": c["num_attention_heads"],
        "n_layers": c["num_hidden_layers"],
        "max_seq_len": c["max_position_embeddings"],
        "rope_parameters": c["rope_parameters"],
        "attn_config": {
            "kv_n_heads": c["num_key_value_heads"],
            "clip_qkv": file.setting("attention.clamp_kqv", None),
        },
        "ffn_config": {
            "ffn_hidden_size": c["intermediate_size"],
            "moe_num_experts": file.setting("expert_count"),
            "moe_top_k": file.setting("expert_used_count"),
        },
    }


def _gpt2(file: GgufFile) -> Config:
    return {
        **named("gpt2", "GPT2LMHeadModel"),
        "n_embd": file.setting("embedding_length"),
        "n_head": file.setting("attention.head_count"),
        "n_layer": depth(file),
        "n_positions": file.tensor("position_embd.weight").shape[0],
        "n_inner": file.tensor("blk.0.ffn_up.weight").shape[0],
        "layer_norm_epsilon": file.setting("attention.layer_norm_epsilon"),
    }


_qwen2 = partial(_qwen, model_type="qwen2", architecture="Qwen2ForCausalLM")
_qwen3 = partial(_qwen, model_type="qwen3", architecture="Qwen3ForCausalLM")

CONFIGS: dict[str, Callable[[GgufFile], Config]] = {
    "command-r": _cohere,
    "dbrx": _dbrx,
    "deepseek2": _deepseek,
    "deepseek32": _deepseek,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm-dsa": _glm,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "minimax-m3": _minimax_m3,
    "mistral3": _llama,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "qwen2": _qwen2,
    "qwen2vl": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_5,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
}
"""By llama.cpp's name for the architecture."""
