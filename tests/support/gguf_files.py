"""Writes GGUF files from checkpoints, with the changes that llama.cpp's converter makes.

The gguf library supplies the tensors' names, the quantiser and the container.
"""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    **{name: name for name in ("qwen2", "qwen3", "gpt2", "dbrx")},
    "cohere": "command-r",
    "deepseek_v32": "deepseek32",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "minimax_m2": "minimax-m2",
    "nemotron_h": "nemotron_h_moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# Each key of the metadata, with the keys of a config that it may come from.
_KEYS = {
    "block_count": "num_hidden_layers n_layer n_layers",
    "context_length": "max_position_embeddings n_positions max_seq_len",
    "embedding_length": "hidden_size n_embd d_model",
    "feed_forward_length": "intermediate_size ffn_hidden_size",
    "attention.head_count": "num_attention_heads n_head n_heads",
    "attention.head_count_kv": "num_key_value_heads kv_n_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.clamp_kqv": "clip_qkv",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts moe_top_k",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "logit_scale": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "moe_latent_size": "moe_latent_size",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim rotary_dim",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel",
    "ssm.state_size": "linear_key_head_dim ssm_state_size",
    "ssm.group_count": "linear_num_key_heads n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_num_heads",
}
# Where a block of each K-quant and I-quant has its fp16 factors.
_FACTORS = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ4_NL: (0,),
    Type.IQ4_XS: (0,),
    Type.IQ2_XXS: (0,),
}


def quantize(values, kind):
    """The library cannot make the K-quants and I-quants, so those get random blocks."""
    if kind not in _FACTORS:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(values.size)
    blocks = random.integers(0, 256, (values.size // weights, size), np.uint8)
    spread = random.uniform(0.5, 1, (len(blocks), 1))

    def scale(factor):
        # A block's minimum is about half its range, so that its weights centre on 0.
        ratios = (1, {Type.Q2_K: 1.5, Type.Q4_K: 7.5}.get(kind, 15.5))
        for at, ratio in zip(_FACTORS[kind], ratios, strict=False):
            blocks[:, at : at + 2] = (spread * factor * ratio).astype(np.float16).view(np.uint8)

    scale(1)
    scale(values.std() / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, metadata, tensors, types=lambda name: Type.F32, *, decoded=False, parts=1):
    """`types` chooses each matrix's type. If `decoded`, its rounded values are stored as F32."""
    architecture = metadata["general.architecture"]
    most = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            full = key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}"
            writer.add_key_value(full, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        matrix = (
            values.ndim > 1 and name.endswith(".weight") and not re.search("_inp|conv|norm", name)
        )
        kind = types(name) if matrix else Type.F32
        kind = Type.F32 if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        stored = quantize(np.ascontiguousarray(values), kind)
        if decoded:
            stored, kind = gguf.dequantize(stored, kind), Type.F32
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def convert(folder):
    """A checkpoint's metadata and tensors, as they are in GGUF."""
    parsed = AutoConfig.from_pretrained(folder)
    c = json.loads(parsed.to_json_string(use_diff=False))
    rope = c.get("rope_parameters") or {}
    c = c.get("attn_config", {}) | c.get("ffn_config", {}) | rope.get("full_attention", rope) | c
    c.setdefault("num_hidden_layers", len(c.get("layers_block_type", ())) or None)
    metadata, tensors = _metadata(c), _tensors(c, load_file(folder / "model.safetensors"))
    if c.get("rope_type") == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](parsed)
        plain = c["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    if c.get("rope_type") == "proportional":
        pairs = metadata["attention.key_length"] // 2
        still = np.arange(pairs) >= pairs * c["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(still, 1e30, 1).astype(np.float32)
    return metadata, tensors


def _metadata(c):
    m = {"general.architecture": ARCHITECTURES[c["model_type"]]}
    for key, names in _KEYS.items():
        m[key] = next((c[name] for name in names.split() if c.get(name) is not None), None)
    if c.get("rope_type") in ("linear", "yarn"):
        m |= {"rope.scaling.type": c["rope_type"], "rope.scaling.factor": c["factor"]}
    types = c.get("layer_types") or ()
    if "sliding_attention" in types:
        m["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in types]
    if "kv_lora_rank" in c:
        m["attention.key_length"] = c["kv_lora_rank"] + c["qk_rope_head_dim"]
        m["attention.value_length"] = c["kv_lora_rank"]
        m["attention.key_length_mla"] = c["qk_nope_head_dim"] + c["qk_rope_head_dim"]
        m["rope.scaling.yarn_log_multiplier"] = 0.1 * c.get("mscale_all_dim", 0)
    if "indexer_types" in c:
        m["attention.indexer.types"] = [each == "full" for each in c["indexer_types"]]
    if "linear_value_head_dim" in c:
        m["attention.recurrent_layers"] = [each == "linear_attention" for each in types]
        m["ssm.inner_size"] = c["linear_value_head_dim"] * c["linear_num_value_heads"]
        m["rope.dimension_count"] = int(c["head_dim"] * c["partial_rotary_factor"])
    if c["model_type"] == "gemma4_text":
        own = {int(index): each for index, each in c["per_layer_config"].items()}
        layers = [c | own.get(index, {}) for index in range(len(types))]
        m["attention.key_length_swa"] = c["head_dim"]
        m["attention.key_length"] = layers[-1]["head_dim"]
        m["attention.head_count_kv"] = [each["num_key_value_heads"] for each in layers]
        wide = c["num_kv_shared_layers"] * c["use_double_wide_mlp"]
        width = c["intermediate_size"]
        m["feed_forward_length"] = [width] * (len(types) - wide) + [2 * width] * wide
    return m


def _tensors(c, stored):
    architecture = ARCHITECTURES[c["model_type"]]
    known = architecture.replace("deepseek32", "glm-dsa")  # which has the same tensors
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names, tensors, experts = gguf.get_tensor_name_map(number, 8), {}, defaultdict(dict)
    changed = {}
    for name, tensor in stored.items():
        changed |= _changed(c, architecture, name.replace("language_model.", ""), tensor)
    for name in list(changed):
        if match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = changed.pop(name)
    for name, each in experts.items():
        name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
        name = re.sub(r"backbone(.*)mixer", r"model\1mlp", name)
        changed[name] = torch.stack([each[index] for index in sorted(each)])
    for name, tensor in changed.items():
        mapped = name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))
        assert mapped, name
        tensors[mapped] = tensor.float().numpy()
    return tensors


def _changed(c, architecture, name, t):
    block = "blk." + "".join(re.findall(r"\.(\d+\.)", name)[:1])
    if architecture == "llama" and re.search(r"[qk]_proj", name):
        heads = c["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        t = t.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        t = t.T
    plus_one = architecture.startswith(("gemma3", "qwen3next", "qwen35"))
    if plus_one and name.endswith("norm.weight") and "linear_attn.norm" not in name:
        t = t + 1
    t = -t.exp() if name.endswith("A_log") else t.squeeze(1) if "conv1d.weight" in name else t
    if architecture.startswith("qwen35") and "linear_attn" in name:
        t = _with_value_heads_tiled(c, name, t)
    if "in_proj_qkvz" in name:
        keys = c["linear_key_head_dim"]
        rows = t.unflatten(0, (c["linear_num_key_heads"], -1))
        values = (rows.shape[1] - 2 * keys) // 2
        *qkv, z = (each.flatten(0, 1) for each in rows.split([keys, keys, values, values], 1))
        return {block + "attn_qkv.weight": torch.cat(qkv), block + "attn_gate.weight": z}
    if "kv_b_proj" in name:
        heads = t.unflatten(0, (c["num_attention_heads"], -1))
        keys, values = heads.split([c["qk_nope_head_dim"], c["v_head_dim"]], 1)
        return {block + "attn_k_b.weight": keys.mT, block + "attn_v_b.weight": values}
    if match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
        kind = "bias" if match[2] else "weight"
        t = t.mT if architecture == "gpt-oss" and not match[2] else t
        if architecture == "gpt-oss" and match[1] == "gate_up":
            return {
                f"{block}ffn_gate_exps.{kind}": t[:, ::2],
                f"{block}ffn_up_exps.{kind}": t[:, 1::2],
            }
        return {f"{block}ffn_{match[1]}_exps.{kind}": t}
    if match := re.search(r"experts\.mlp\.(w1|v1|w2)$", name):
        t = t.unflatten(0, (c["moe_num_experts"], -1))
        return {f"{name}.weight": t.mT if match[1] == "w2" else t}
    if architecture.startswith("nemotron") and name.endswith(("A_log", ".D", "mixer.norm.weight")):
        t = t.view(c["n_groups"], -1) if "norm" in name else t[:, None]
    renames = {
        "dt_bias": "ssm_dt.bias",
        "sinks": "attn_sinks.weight",
        "e_score_correction_bias": "exp_probs_b.bias",
        "layer_scalar": "layer_output_scale.weight",
        "scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
    }
    last = name.rpartition(".")[2]
    return {block + renames[last] if last in renames else name: t}


def _with_value_heads_tiled(c, name, t):
    heads, key_heads = c["linear_num_value_heads"], c["linear_num_key_heads"]
    if name.endswith("norm.weight"):
        return t
    if "out_proj" in name:
        return _with_value_heads_tiled(c, "", t.T).T
    kept = 2 * key_heads * c["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    by_head = t[kept:].unflatten(0, (key_heads, heads // key_heads, -1))
    return torch.cat([t[:kept], by_head.transpose(0, 1).flatten(0, 2)])


def byte_level_vocabulary(folder, rule):
    """The metadata of the tokenizer in a folder."""
    stored = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids, merges = stored["model"]["vocab"], stored["model"]["merges"]
    tokens, added = sorted(ids, key=ids.get), {each["content"] for each in stored["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": rule,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": ids.get(config.get("bos_token")),
        "tokenizer.ggml.eos_token_id": ids.get(config.get("eos_token")),
        "tokenizer.chat_template": config.get("chat_template"),
    }
