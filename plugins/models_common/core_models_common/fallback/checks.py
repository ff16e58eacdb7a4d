"""Checks of the config and the modules. `probe` would catch most of this, less clearly."""

from copy import deepcopy
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from core.layers import ModelConfig

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_IGNORED_KEYS = (
    *("attn_implementation", "_attn_implementation"),  # which could name a kernel to download
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("quantization_config", "wrapper_config"),
)


class FallbackError(Exception):
    """The fallback cannot run this model. The message gives the reason and a fix."""

    def __init__(self, reason: str, fix: str = "Install or write a plugin for it.") -> None:
        super().__init__(f"{reason}. {fix}")


def transformers_model(config: ModelConfig, architecture: str) -> tuple[Any, Any]:
    """transformers' class for the model, and its config.

    A wrapper's decoder is built as a causal language model if its type has one. Otherwise the
    wrapper itself is built, and `Skeleton` drops its towers.
    """
    values, wrapper = config.to_dict(), config.get("wrapper_config", {})
    model_type, version = str(config.get("model_type")), transformers.__version__
    generative = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if config.get("is_encoder_decoder") or wrapper.get("is_encoder_decoder"):
        raise FallbackError("it is an encoder-decoder model", "Choose a decoder-only one.")
    whole_wrapper = bool(wrapper) and not generative
    if whole_wrapper:
        values, model_type = dict(wrapper), str(wrapper.get("model_type"))
        values["tie_word_embeddings"] = config.tie_word_embeddings
        generative = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(model_type)

    upgrade = "Upgrade transformers, or install or write a plugin for it."
    if generative != architecture and values.get("auto_map"):
        raise FallbackError(
            f"its code comes with the checkpoint and is not in transformers {version}, and Core "
            "never runs a checkpoint's code",
            upgrade,
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise FallbackError(
            f"transformers {version} does not know the model type {model_type!r}", upgrade
        )
    if generative != architecture:
        raise FallbackError(
            f"the causal language model of the type {model_type!r} is {generative}"
            if generative
            else f"transformers has no causal language model of the type {model_type!r}",
            "Choose a checkpoint that generates text, or install a plugin that provides this one.",
        )

    kind = transformers.CONFIG_MAPPING[model_type]
    values = _without_ignored(deepcopy(values))
    parsed = kind.from_dict({k: v for k, v in values.items() if k not in kind.attribute_map})
    towers = {key for key in parsed.sub_configs if key.startswith(("vision", "audio", "text"))}
    reasons = []
    if towers and not whole_wrapper:
        reasons.append(
            f"it is multimodal, and its decoder cannot be built without its {min(towers)}"
        )
    if kinds := set(getattr(parsed.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        named = " and ".join(sorted(kinds))
        reasons.append(
            f"it has {named} layers, and the fallback has only full, sliding and chunked ones"
        )
    if config.get("alibi"):
        reasons.append("it uses ALiBi, which Core's attention lacks")
    if reasons:
        raise FallbackError("; ".join(reasons))
    return getattr(transformers, architecture), parsed


def _without_ignored(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_ignored(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in _IGNORED_KEYS
    }


def check_modules(model: Any) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise FallbackError(
                f"{name} is a state-space, recurrent or convolutional layer, whose state the "
                "fallback cannot cache"
            )
    if not model._can_set_attn_implementation():
        raise FallbackError(
            "it computes attention by itself, as models with ALiBi and many older ones do, and "
            "not through transformers' attention interface"
        )


def rope_limit(config: Any, max_len: int) -> tuple[int, str]:
    """The length up to `max_len` at which the rope's frequencies do not yet depend on the longest
    sequence in the batch, and why a longer one is refused."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind, limit = each.get("rope_type"), max_len
        if kind == "longrope" or each.get("long_mscale"):
            limit = each["original_max_position_embeddings"]
        elif kind == "dynamic":
            limit = config.max_position_embeddings
        if max_len > limit:
            return limit, (
                f"beyond {limit} tokens its {kind} rope changes with the length of the batch, "
                "which would spoil cached keys"
            )
    return max_len, ""
