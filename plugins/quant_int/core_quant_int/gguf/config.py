"""Rebuilds config.json and generation_config.json from a GGUF file's metadata."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType, GGMLQuantizationType, dequantize

from core.errors import StartupError, printable
from core_quant_int.gguf.file import GgufFile, damaged
from core_quant_int.gguf.tokenizer import stop_ids

Config = dict[str, Any]

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED = ("attention.temperature_scale", "attention.max_alibi_bias", "rope.scaling.alpha")
"""Settings that change a known architecture's mathematics in a way that its class lacks."""


def write_config(paths: Sequence[Path], folder: Path) -> None:
    file = GgufFile(paths)
    sampling = {
        name: value
        for key, name in _SAMPLING.items()
        if (value := file.get(f"general.sampling.{key}", None)) is not None
    }
    (folder / "config.json").write_text(json.dumps(model_config(file), indent=2))
    generation = sampling | {"eos_token_id": stop_ids(file)}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def model_config(file: GgufFile) -> Config:
    """The model's config.json. Raises StartupError if no native family can serve it."""
    if file.get("general.type", "model") != "model" or not file.setting("attention.causal", True):
        raise StartupError(
            f"{file.path} is an adapter, a projector or an encoder, and not a model that "
            "generates text. Name the model's own file."
        )
    if file.architecture not in _FAMILIES:
        raise StartupError(
            f"{file.path} is a {printable(file.architecture)} model, which Core cannot read from "
            f"GGUF; it reads {', '.join(sorted(_FAMILIES))}. Use the safetensors checkpoint."
        )
    for key in _UNSUPPORTED:
        if file.setting(key, 0):
            raise StartupError(
                f"{file.path} sets {key}, which Core cannot read from GGUF. Use the safetensors "
                "checkpoint."
            )
    try:
        return _tokens_and_types(file) | _FAMILIES[file.architecture](file)
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise damaged(file.path, error) from None


def depth(file: GgufFile) -> int:
    """The number of layers. The file's own count includes the MTP layers."""
    layers = file.setting("block_count") - file.setting("nextn_predict_layers", 0)
    if not 0 < layers <= len(file.tensors):
        raise ValueError(f"it claims {layers} layers")
    return int(layers)


def _tokens_and_types(file: GgufFile) -> Config:
    sizes = Counter[GGMLQuantizationType]()
    for tensor in file.tensors.values():
        sizes[tensor.type] += tensor.rows * tensor.row_bytes
    vocabulary = file.tensor("token_embd.weight").shape[0]
    commonest = sizes.most_common(1)[0][0].name
    # Gemma's activations overflow fp16.
    half = "bfloat16" if file.architecture.startswith("gemma") else "float16"
    return {
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", None),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id", None),
        "pad_token_id": None,
        "dtype": {"F32": "float32", "F16": half}.get(commonest, "bfloat16"),
        "quantization_config": {"quant_method": "gguf", "commonest_type": commonest},
    }


def _named(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def _largest(value: int | list[int]) -> int:
    """A hybrid model has a size for each layer, which is 0 where it does not apply."""
    return max(value) if isinstance(value, list) else value


def _decoder(file: GgufFile) -> Config:
    """The keys that most families share."""
    hidden, heads = file.setting("embedding_length"), _largest(file.setting("attention.head_count"))
    return {
        "num_hidden_layers": depth(file),
        "hidden_size": hidden,
        "intermediate_size": _largest(file.setting("feed_forward_length", hidden)),
        "num_attention_heads": heads,
        "num_key_value_heads": _largest(file.setting("attention.head_count_kv", heads)),
        "head_dim": file.setting("attention.key_length", hidden // heads),
        "max_position_embeddings": file.setting("context_length"),
        "rms_norm_eps": file.setting("attention.layer_norm_rms_epsilon", 1e-5),
        "attention_bias": file.has("attn_output.bias"),
        "rope_parameters": _rope(file),
    }


def _rope(file: GgufFile, default_base: float = 10_000.0) -> Config:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", default_base)}
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear", 0))
    kind = file.setting("rope.scaling.type", "linear" if factor else "none")
    if kind == "none":
        return rope
    if kind not in ("linear", "yarn"):
        raise StartupError(f"{file.path} has the rope scaling {kind!r}, which Core cannot read.")
    rope |= {"rope_type": kind, "factor": factor or 1.0}
    if kind == "linear":
        return rope
    original = file.setting("rope.scaling.original_context_length", file.setting("context_length"))
    strength = round(file.setting("rope.scaling.yarn_log_multiplier", 0) * 10, 6) or None
    options = {
        "original_max_position_embeddings": original,
        "attention_factor": file.setting("rope.scaling.yarn_attn_factor", None),
        "beta_fast": file.setting("rope.scaling.yarn_beta_fast", None),
        "beta_slow": file.setting("rope.scaling.yarn_beta_slow", None),
        "truncate": file.setting("rope.scaling.yarn_truncate", None),
        "mscale": strength,
        "mscale_all_dim": strength,
    }
    return rope | {key: value for key, value in options.items() if value is not None}


def _rope_divisors(file: GgufFile) -> np.ndarray:
    tensor = file.tensor("rope_freqs.weight")
    return dequantize(tensor.read(0, tensor.rows), tensor.type).reshape(-1)


def _experts(file: GgufFile, count_key: str) -> Config:
    return {
        count_key: file.setting("expert_count"),
        "num_experts_per_tok": file.setting("expert_used_count"),
    }


def _layer_types(file: GgufFile, key: str, other: str, period: int) -> list[str]:
    """`key` has a flag for each layer that is of the `other` type, or the period of full layers."""
    pattern, layers = file.setting(key, period), depth(file)
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern for index in range(layers)]
    return [other if flag else "full_attention" for flag in pattern[:layers]]


def _llama(file: GgufFile) -> Config:
    """Also Mistral and Mixtral. The converter drops Mistral's window, so attention is full."""
    config = _decoder(file)
    if "rope_freqs.weight" in file.tensors:
        # Llama 3's scaling is stored as its result, a divisor for each frequency.
        divisors = _rope_divisors(file).tolist()
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": config["max_position_embeddings"],
        }
    if file.setting("expert_count", 0):
        experts = _experts(file, "num_local_experts")
        return config | experts | _named("mixtral", "MixtralForCausalLM")
    return config | {"mlp_bias": file.has("ffn_down.bias")} | _named("llama", "LlamaForCausalLM")


def _qwen(file: GgufFile, model_type: str, architecture: str) -> Config:
    return _decoder(file) | _named(model_type, architecture)


def _qwen3_moe(file: GgufFile) -> Config:
    dense = [i for i in range(depth(file)) if f"blk.{i}.ffn_gate_inp.weight" not in file.tensors]
    return {
        **_qwen(file, "qwen3_moe", "Qwen3MoeForCausalLM"),
        **_experts(file, "num_experts"),
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "mlp_only_layers": dense,
        "norm_topk_prob": True,
    }


def _qwen3_5(file: GgufFile) -> Config:
    """Also Qwen3-Next, which the converter has rearranged into the same model as Qwen3.5's."""
    config, value_heads = _decoder(file), file.setting("ssm.time_step_rank")
    fraction = file.setting("rope.dimension_count") / config["head_dim"]
    period = file.setting("full_attention_interval", 4)
    config["rope_parameters"] |= {"partial_rotary_factor": fraction}
    config |= {
        "layer_types": _layer_types(file, "attention.recurrent_layers", "linear_attention", period),
        "linear_conv_kernel_dim": file.setting("ssm.conv_kernel"),
        "linear_key_head_dim": file.setting("ssm.state_size"),
        "linear_value_head_dim": file.setting("ssm.inner_size") // value_heads,
        "linear_num_key_heads": file.setting("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": file.setting("nextn_predict_layers", 0),
    }
    if not file.setting("expert_count", 0):
        return config | _named("qwen3_5_text", "Qwen3_5ForCausalLM")
    return {
        **config,
        **_named("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
        **_experts(file, "num_experts"),
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.setting("expert_shared_feed_forward_length"),
    }


def _gemma(file: GgufFile) -> Config:
    window = file.setting("attention.sliding_window", None)
    pattern = ("attention.sliding_window_pattern", "sliding_attention", 6 if window else 1)
    local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10_000.0)}
    return _decoder(file) | {
        "sliding_window": window,
        "layer_types": _layer_types(file, *pattern),
        "rope_parameters": {"full_attention": _rope(file, 1e6), "sliding_attention": local},
        "final_logit_softcapping": file.setting("final_logit_softcapping", 0) or None,
    }


def _gemma3(file: GgufFile) -> Config:
    config = _gemma(file)
    # The file does not have the scale of attention. Only the 27B, of 62 layers, departs from it.
    per_head = config["hidden_size"] // config["num_attention_heads"]
    scalar = per_head if config["num_hidden_layers"] == 62 else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar} | _named("gemma3_text", "Gemma3ForCausalLM")


def _gemma4(file: GgufFile) -> Config:
    config, kv_heads = _gemma(file), file.setting("attention.head_count_kv")
    types, widths = config["layer_types"], np.atleast_1d(file.setting("feed_forward_length"))
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(types)
    full = [index for index, kind in enumerate(types) if kind == "full_attention"]
    config["rope_parameters"]["full_attention"] |= {
        "rope_type": "proportional",  # the pairs that do not rotate have a huge divisor
        "partial_rotary_factor": float((_rope_divisors(file) == 1).mean()),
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
        **_named("gemma4_text", "Gemma4ForCausalLM"),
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
    config = _decoder(file)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # older files do not say
    return {
        **config,
        **_named("gpt_oss", "GptOssForCausalLM"),
        **_experts(file, "num_local_experts"),
        "intermediate_size": file.setting("expert_feed_forward_length"),
        "sliding_window": file.setting("attention.sliding_window"),
        "layer_types": _layer_types(
            file, "attention.sliding_window_pattern", "sliding_attention", 2
        ),
    }


def _routing(file: GgufFile) -> Config:
    """DeepSeek's router, which other families have too."""
    groups = file.setting("expert_group_count", 1) or 1
    return _experts(file, "n_routed_experts") | {
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "n_shared_experts": file.setting("expert_shared_count", 0),
        "n_group": groups,
        "topk_group": file.setting("expert_group_used_count", groups) or groups,
        "norm_topk_prob": file.setting("expert_weights_norm", False),
        "routed_scaling_factor": file.setting("expert_weights_scale", 1.0),
    }


def _deepseek(file: GgufFile) -> Config:
    """DeepSeek V2 to V3.2, and Kimi K2. Newer files give the sizes of heads under other keys."""
    config, rope = _decoder(file) | _routing(file), file.setting("rope.dimension_count")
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
        return config | _named(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM")
    return {
        **config,
        **_named("deepseek_v32", "DeepseekV32ForCausalLM"),
        "index_n_heads": file.setting("attention.indexer.head_count"),
        "index_head_dim": file.setting("attention.indexer.key_length"),
        "index_topk": file.setting("attention.indexer.top_k"),
    }


def _nemotron_h(file: GgufFile) -> Config:
    config, heads = _decoder(file), file.setting("ssm.time_step_rank")
    kinds = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}
    types = [
        next((kinds[name] for name in kinds if f"blk.{i}.{name}.weight" in file.tensors), "mlp")
        for i in range(config.pop("num_hidden_layers"))
    ]
    if "moe" in types:
        config |= _routing(file) | {
            "moe_shared_expert_intermediate_size": file.setting(
                "expert_shared_feed_forward_length"
            ),
            "moe_latent_size": file.setting("moe_latent_size", None),
        }
    del config["rope_parameters"]
    mixer = file.tensor(f"blk.{types.index('linear_attention')}.ssm_out.weight")
    return {
        **config,
        **_named("nemotron_h", "NemotronHForCausalLM"),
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
        **_decoder(file),
        **_named("cohere", "CohereForCausalLM"),
        "layer_norm_eps": file.setting("attention.layer_norm_epsilon"),
        "logit_scale": file.setting("logit_scale"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }


def _dbrx(file: GgufFile) -> Config:
    c = _decoder(file)
    return {
        **_named("dbrx", "DbrxForCausalLM"),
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
        **_named("gpt2", "GPT2LMHeadModel"),
        "n_embd": file.setting("embedding_length"),
        "n_head": file.setting("attention.head_count"),
        "n_layer": depth(file),
        "n_positions": file.tensor("position_embd.weight").shape[0],
        "n_inner": file.tensor("blk.0.ffn_up.weight").shape[0],
        "layer_norm_epsilon": file.setting("attention.layer_norm_epsilon"),
    }


_qwen2 = partial(_qwen, model_type="qwen2", architecture="Qwen2ForCausalLM")
_qwen3 = partial(_qwen, model_type="qwen3", architecture="Qwen3ForCausalLM")

_FAMILIES: dict[str, Callable[[GgufFile], Config]] = {
    "command-r": _cohere,
    "dbrx": _dbrx,
    "deepseek2": _deepseek,
    "deepseek32": _deepseek,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "llama": _llama,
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
