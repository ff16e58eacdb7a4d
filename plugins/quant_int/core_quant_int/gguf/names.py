"""transformers' name for each of llama.cpp's tensors, family by family.

A key is a name without its `blk.N.` and, unless it is given whole, without `.weight` or `.bias`.
In a value, `{layer}` is the layer's module and `{expert}` an expert's number.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Names:
    """One family's names."""

    tensors: dict[str, str]
    layer: str = "model.layers.{}"
    mtp_layer: str | None = None
    """The module of the MTP layer, if Core can draft with it. The file has it as a last block."""

    def extended(self, tensors: dict[str, str]) -> "Names":
        return replace(self, tensors=self.tensors | tensors)


def _in(module: str, **names: str) -> dict[str, str]:
    prefix = f"{{layer}}.{module}." if module else "{layer}."
    return {stored: prefix + name for stored, name in names.items()}


def _mlp(
    module: str, suffix: str = "", parts: str = "gate_proj up_proj down_proj"
) -> dict[str, str]:
    stored = (f"ffn_{name}{suffix}" for name in ("gate", "up", "down"))
    return _in(module, **dict(zip(stored, parts.split(), strict=True)))


def _attention(module: str) -> dict[str, str]:
    projections = {f"attn_{name}": f"{name}_proj" for name in "qkv"}
    return _in(
        module, **projections, attn_output="o_proj", attn_q_norm="q_norm", attn_k_norm="k_norm"
    )


def _router(module: str) -> dict[str, str]:
    bias = f"{{layer}}.{module}.e_score_correction_bias"
    return {"ffn_gate_inp": f"{{layer}}.{module}", "exp_probs_b.bias": bias}


def _recurrence(module: str) -> dict[str, str]:
    names = _in(module, ssm_a="A_log", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj")
    return names | {"ssm_dt.bias": f"{{layer}}.{module}.dt_bias"}


DEFAULT = Names(
    {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        **_in("", attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        **_in("", post_attention_norm="post_attention_layernorm"),
        **_attention("self_attn"),
        **_mlp("mlp"),
        **_router("mlp.gate"),
        **_mlp("mlp.experts.{expert}", "_exps"),
        **_mlp("mlp.shared_experts", "_shexp"),
    }
)

_LLAMA = DEFAULT.extended(
    _router("block_sparse_moe.gate")
    | _mlp("block_sparse_moe.experts.{expert}", "_exps", "w1 w3 w2")
)

_MINIMAX = _LLAMA.extended(
    {
        **_mlp("block_sparse_moe.shared_experts", "_shexp"),
        **{
            f"indexer.{name}": f"{{layer}}.self_attn.index_{name}"
            for name in ("q_proj", "k_proj", "q_norm", "k_norm")
        },
    }
)

_GPT_OSS = DEFAULT.extended(
    _router("mlp.router") | {"attn_sinks.weight": "{layer}.self_attn.sinks"}
)

_GEMMA = DEFAULT.extended(
    {
        **_in("", ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"),
        **_in("", pre_ffw_norm_2="pre_feedforward_layernorm_2", ffn_gate_inp="router.proj"),
        **_in("", post_ffw_norm_1="post_feedforward_layernorm_1"),
        **_in("", post_ffw_norm_2="post_feedforward_layernorm_2"),
        **_in("", inp_gate="per_layer_input_gate", proj="per_layer_projection"),
        **_in("", post_norm="post_per_layer_input_norm"),
        **_mlp("experts.{expert}", "_exps"),
        "ffn_gate_inp.scale": "{layer}.router.scale",
        "ffn_down_exps.scale": "{layer}.router.per_expert_scale",
        "layer_output_scale.weight": "{layer}.layer_scalar",
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
)

_QWEN3_5 = replace(DEFAULT, mtp_layer="mtp.layers.0").extended(
    {
        **_recurrence("linear_attn"),
        **_in("linear_attn", attn_qkv="in_proj_qkv", attn_gate="in_proj_z"),
        **_in("linear_attn", ssm_beta="in_proj_b", ssm_alpha="in_proj_a"),
        **_mlp("mlp.shared_expert", "_shexp"),
        **_in("mlp", ffn_gate_inp_shexp="shared_expert_gate"),
        "nextn.eh_proj": "mtp.fc",
        "nextn.enorm": "mtp.pre_fc_norm_embedding",
        "nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "nextn.shared_head_norm": "mtp.norm",
    }
)

_DEEPSEEK = replace(DEFAULT, mtp_layer=DEFAULT.layer).extended(
    {
        **_in("self_attn", attn_q_a="q_a_proj", attn_q_a_norm="q_a_layernorm", attn_q_b="q_b_proj"),
        **_in("self_attn", attn_kv_a_mqa="kv_a_proj_with_mqa", attn_kv_a_norm="kv_a_layernorm"),
        **_in("self_attn", attn_kv_b="kv_b_proj"),
        "indexer.k_norm": "{layer}.self_attn.indexer.k_norm",
        "indexer.proj": "{layer}.self_attn.indexer.weights_proj",
        "indexer.attn_k": "{layer}.self_attn.indexer.wk",
        "indexer.attn_q_b": "{layer}.self_attn.indexer.wq_b",
        **{f"nextn.{name}": f"{{layer}}.{name}" for name in ("eh_proj", "enorm", "hnorm")},
        "nextn.shared_head_norm": "{layer}.shared_head.norm",
    }
)

_NEMOTRON_H = Names(
    {
        "token_embd": "backbone.embeddings",
        "output_norm": "backbone.norm_f",
        "output": "lm_head",
        **_in("", attn_norm="norm"),
        **_attention("mixer"),
        **_recurrence("mixer"),
        **_in("mixer", ssm_in="in_proj", ssm_d="D"),
        **_in("mixer", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
        **_mlp("mixer"),
        **_router("mixer.gate"),
        **_mlp("mixer.experts.{expert}", "_exps"),
        **_mlp("mixer.shared_experts", "_shexp"),
    },
    layer="backbone.layers.{}",
)

_DBRX = Names(
    {
        "token_embd": "transformer.wte",
        "output_norm": "transformer.norm_f",
        "output": "lm_head",
        **_in("norm_attn_norm", attn_norm="norm_1", attn_output_norm="norm_2"),
        **_in("norm_attn_norm.attn", attn_qkv="Wqkv", attn_output="out_proj"),
        **_router("ffn.router.layer"),
        **_mlp("ffn.experts.mlp.{expert}", "_exps", "w1 v1 w2"),
    },
    layer="transformer.blocks.{}",
)

_GPT2 = Names(
    {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        **_in("", attn_norm="ln_1", ffn_norm="ln_2"),
        **_in("attn", attn_qkv="c_attn", attn_output="c_proj"),
        **_in("mlp", ffn_up="c_fc", ffn_down="c_proj"),
    },
    layer="transformer.h.{}",
)

FAMILIES = {
    "dbrx": _DBRX,
    "gpt2": _GPT2,
    "gpt-oss": _GPT_OSS,
    **dict.fromkeys(("llama", "mistral3"), _LLAMA),
    **dict.fromkeys(("gemma3", "gemma4"), _GEMMA),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _QWEN3_5),
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _DEEPSEEK),
    **dict.fromkeys(("minimax-m2", "minimax-m3"), _MINIMAX),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_H),
}
"""By llama.cpp's name for the architecture. The others have the `DEFAULT` names."""
