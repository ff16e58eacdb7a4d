"""What a config and a model's modules rule out. `probe` would catch most of it, less clearly."""

from copy import deepcopy
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from core.layers import ModelConfig

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_LEFT_OUT = (
    *("attn_implementation", "_attn_implementation"),  # which could name a kernel to download
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    "quantization_config",
)


class UnfitError(Exception):
    """Why the fallback cannot run a model, and what would help if a native class is not needed."""

    def __init__(self, reason: str, fix: str = "Install or write a plugin for it.") -> None:
        super().__init__(f"{reason}. {fix}")


def admit_config(config: ModelConfig, architecture: str) -> tuple[Any, Any]:
    """transformers' class for the model, and its config."""
    model_type, version = str(config.get("model_type")), transformers.__version__
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if config.get("is_encoder_decoder"):
        raise UnfitError("it is an encoder-decoder model", "Choose a decoder-only one.")
    if causal != architecture and config.get("auto_map"):
        raise UnfitError(
            f"its code comes with the checkpoint and is not in transformers {version}, and Core "
            "never runs a checkpoint's code",
            "Upgrade transformers, or install or write a plugin for it.",
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnfitError(
            f"transformers {version} does not know the model type {model_type!r}",
            "Upgrade transformers, or install or write a plugin for it.",
        )
    if causal != architecture:
        raise UnfitError(
            f"the causal language model of the type {model_type!r} is {causal}"
            if causal
            else f"transformers has no causal language model of the type {model_type!r}",
            "Choose a checkpoint that generates text, or install a plugin that provides this one.",
        )

    kind, values = transformers.CONFIG_MAPPING[model_type], deepcopy(config.to_dict())
    for key in (*_LEFT_OUT, *kind.attribute_map):
        values.pop(key, None)
    parsed = kind.from_dict(values)
    if others := [key for key in parsed.sub_configs if key.startswith(("vision", "audio", "text"))]:
        raise UnfitError(f"it is multimodal, as its {others[0]} shows", "Choose a text-only model.")
    if kinds := set(getattr(parsed, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnfitError(f"it has {min(kinds)} layers, and Core's cache serves plain attention")
    if config.get("alibi"):
        raise UnfitError("it uses ALiBi, which Core's attention lacks")
    return getattr(transformers, architecture), parsed


def admit_modules(model: Any) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise UnfitError(
                f"{name} is a state-space, recurrent or convolutional layer, whose state Core's "
                "cache cannot hold"
            )
    if not model._can_set_attn_implementation():
        raise UnfitError(
            "it computes attention by itself, as models with ALiBi and many older ones do, and "
            "not through transformers' attention interface"
        )


def admit_rope(config: Any, max_len: int) -> None:
    """Some scalings switch frequencies by the longest sequence in the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind, limit = each.get("rope_type"), max_len
        if kind == "longrope" or each.get("long_mscale"):
            limit = each["original_max_position_embeddings"]
        elif kind == "dynamic":
            limit = config.max_position_embeddings
        if max_len > limit:
            raise UnfitError(
                f"beyond {limit} tokens its {kind} rope changes with the length of the batch, "
                "which would spoil cached keys",
                f"Pass --max-model-len {limit}.",
            )
