"""The keys of config.json that several families read from a GGUF file in the same way."""

from typing import Any

import numpy as np
from gguf import dequantize

from core.errors import StartupError
from core_quant_int.gguf.file import GgufFile

Config = dict[str, Any]


def depth(file: GgufFile) -> int:
    """The number of layers. The file's own count includes the MTP layers."""
    layers = file.setting("block_count") - file.setting("nextn_predict_layers", 0)
    if not 0 < layers <= len(file.tensors):
        raise ValueError(f"it claims {layers} layers")
    return int(layers)


def named(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def _largest(value: int | list[int]) -> int:
    """A hybrid model has a size for each layer, which is 0 where it does not apply."""
    return max(value) if isinstance(value, list) else value


def decoder_keys(file: GgufFile) -> Config:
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
        "rope_parameters": rope_parameters(file),
    }


def rope_parameters(file: GgufFile, default_base: float = 10_000.0) -> Config:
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


def rope_divisors(file: GgufFile) -> np.ndarray:
    tensor = file.tensor("rope_freqs.weight")
    return dequantize(tensor.read(0, tensor.rows), tensor.type).reshape(-1)


def expert_keys(file: GgufFile, count_key: str) -> Config:
    return {
        count_key: file.setting("expert_count"),
        "num_experts_per_tok": file.setting("expert_used_count"),
    }


def layer_types(file: GgufFile, key: str, other: str, period: int) -> list[str]:
    """`key` has a flag for each layer that is of the `other` type, or the period of full layers."""
    pattern, layers = file.setting(key, period), depth(file)
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern for index in range(layers)]
    return [other if flag else "full_attention" for flag in pattern[:layers]]


def routing_keys(file: GgufFile) -> Config:
    """DeepSeek's router, which other families have too."""
    groups = file.setting("expert_group_count", 1) or 1
    return expert_keys(file, "n_routed_experts") | {
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "n_shared_experts": file.setting("expert_shared_count", 0),
        "n_group": groups,
        "topk_group": file.setting("expert_group_used_count", groups) or groups,
        "norm_topk_prob": file.setting("expert_weights_norm", False),
        "routed_scaling_factor": file.setting("expert_weights_scale", 1.0),
    }
