"""Small DeepSeek V4 checkpoints, under the names and in the formats that DeepSeek publishes."""

import json
import re

import torch
from safetensors.torch import save_file

from core.attention import CacheSpec, CompressedSpec, CompressSpec
from core.ops import Heads
from tests.support import quantized as q

# The real window and ratios, in a layer of each kind. Top-k is passed at the 100th token.
SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 48,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 24,
    "num_hash_layers": 1,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}
# With several blocks of fp8 in each direction, and a ragged one in `q_lora_rank`.
WIDE = SMALL | {
    "hidden_size": 256,
    "head_dim": 128,
    "q_lora_rank": 160,
    "o_lora_rank": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
}
DISTRIBUTIONS = {
    "*.tid2eid": (0, 8),
    "*.sinks": (3, 1),
    "*.position_bias": (0, 1),
    "*scale": (1, 0.3),
}
ROTATED = (
    Heads(5, 512),
    Heads(1, 42, weighted=True),
    Heads(1, 16, weighted=True, ratio=4),
    Heads(3, 16, normed=False),
)

# From transformers' names in memory, in order.
_PUBLISHED_NAMES = (
    (r"^model\.", ""),
    ("^embed_tokens", "embed"),
    ("^lm_head", "head"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    (r"compressor\.indexer\.(scorer\.|(?=q_b))", "indexer."),
    (r"compressor\.indexer", "indexer.compressor"),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    ("position_bias", "ape"),
    ("kv_proj", "wkv"),
    (r"\b([qo])_([ab])_proj", r"w\1_\2"),
    ("q_a_norm", "q_norm"),
    ("sinks", "attn_sink"),
    ("self_attn", "attn"),
    ("mlp", "ffn"),
    ("e_score_correction_bias", "bias"),
    ("gate_proj", "w1"),
    ("up_proj", "w3"),
    ("down_proj", "w2"),
)
_ROUTED = re.compile(r"\.experts\.")
_BLOCK_FP8 = re.compile(r"(attn\.w|indexer\.wq_b|shared_experts|[eh]_proj)")


def pooling_spec(width, ratio, overlap=False, dtype="float32"):
    state = CacheSpec((("state", 3 + 3 * overlap, width),), "float32", 1, per_request=True)
    return CompressSpec(dtype, width, ratio, overlap, state)


def compressed_spec(heads=2, width=32, dtype="float32", cache=None, window=128, ratio=0, top_k=0):
    stored = ((("kv", 1, width),), cache or dtype)
    entries = CacheSpec(*stored, max(1, 16 // ratio), ratio=ratio) if ratio else None
    return CompressedSpec(
        dtype, heads, width, 8, 0.2, CacheSpec(*stored, 16, window), entries, top_k
    )


def published_name(name):
    for pattern, replacement in _PUBLISHED_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _matrices(name, tensor):
    """Views of the matrices in one of transformers' tensors, by their names in memory."""
    experts, _, projection = name.rpartition(".")
    if not experts.endswith(".experts"):
        return {name: tensor}
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    return {
        f"{experts}.{expert}.{part}.weight": rows
        for expert, matrix in enumerate(tensor)
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def _encode(name, weight, expert_dtype):
    """The stored tensors by their suffixes, and the values that they stand for."""
    if _ROUTED.search(name) and expert_dtype == "fp4":
        packed, values = q.mxfp4()(weight)
        scale = packed["weight_scale"].view(torch.float8_e8m0fnu)
        return {"weight": packed["weight"].view(torch.int8), "scale": scale}, values
    scales = torch.float8_e8m0fnu if expert_dtype == "fp4" else torch.float32
    return q.fp8((128, 128), name="scale", dtype=scales)(weight)


def publish(folder, tensors, sizes, expert_dtype=None):
    """Writes transformers' `tensors`, with a config.json in DeepSeek's keys.

    With `expert_dtype` they are quantised, as in the chat ("fp4") or base ("fp8") models, and then
    changed in place to the values that were stored.
    """
    stored = {}
    for in_memory, tensor in tensors.items():
        for name, matrix in _matrices(in_memory, tensor).items():
            name = published_name(name)
            if expert_dtype and (_ROUTED.search(name) or _BLOCK_FP8.search(name)):
                parts, values = _encode(name, matrix, expert_dtype)
                matrix.copy_(values)
                stored |= {name.replace(".weight", f".{k}"): v for k, v in parts.items()}
            else:
                stored[name] = matrix
    config = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "torch_dtype": "float32",
        "vocab_size": 301,
        "eos_token_id": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
    }
    if expert_dtype:
        formats = q.BLOCK_FP8 | {"scale_fmt": "ue8m0"}
        config |= {"expert_dtype": expert_dtype, "quantization_config": formats}
    folder.mkdir(exist_ok=True)
    save_file({n: t.contiguous().clone() for n, t in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder
