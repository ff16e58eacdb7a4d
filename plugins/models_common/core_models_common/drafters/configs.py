"""Reads a drafter's config.json, in either dialect, and checks it against the target's.

The authors' dialect is a flat Llama or Qwen3 config. That of the `speculators` library nests such a
config under `transformer_layer_config`. Both become a flat one, with `target_depths`: the layers of
the target whose inputs the drafter reads.
"""

from typing import Any

from core.errors import StartupError

Config = dict[str, Any]

_ADVICE = "Use the drafter that was trained for this model."


def eagle3(stored: Config, target: Config) -> Config:
    nested = "transformer_layer_config" in stored
    config, layers = _flatten(stored, "eagle_config"), target["num_hidden_layers"]
    if config.get("parallel_drafting"):
        raise StartupError("EAGLE-3 with parallel_drafting is not supported. Choose another.")
    config.setdefault("norm_before_residual", nested)
    # A flat config's model_type may be the target's. Its architecture names the drafter's layer.
    kind = (
        stored["transformer_layer_config"].get("model_type") if nested else config["architectures"]
    )
    config["head_norms"] = "qwen3" in str(kind).lower()
    depths = config.get("eagle_aux_hidden_state_layer_ids") or [2, layers // 2, layers - 3]
    return _checked(config, target, depths if config.get("use_aux_hidden_state", True) else [])


def dflash(stored: Config, target: Config) -> Config:
    config = _flatten(stored, "dflash_config")
    if "transformer_layer_config" in stored:
        depths = config["aux_hidden_state_layer_ids"]
        config["causal_windows"] = not config.get("sliding_window_non_causal", False)
    else:
        depths = [index + 1 for index in config["target_layer_ids"]]  # which name outputs
        config["causal_windows"] = config.get("causal", config.get("is_causal", True))
        config["causal_layers"] = config.get("causal", config.get("is_causal", False))
    if not 0 <= config["mask_token_id"] < config["vocab_size"]:
        raise StartupError(f"Its mask_token_id {config['mask_token_id']} is no token. {_ADVICE}")
    if not depths:
        raise StartupError(f"It names no layers of the target to read. {_ADVICE}")
    return _checked(config, target, depths)


def _flatten(stored: Config, section: str) -> Config:
    """All the keys on one level, without those that are null. The result is a Qwen3 config,
    which can describe a Llama layer too."""
    levels = (stored, stored.get("transformer_layer_config"), stored.get(section))
    items = (item for level in levels for item in (level or {}).items())
    config = {key: value for key, value in items if value is not None}
    config.pop("transformer_layer_config", None)
    if "kv_lora_rank" in config:
        raise StartupError("Its layers have latent attention. Choose a drafter with Llama layers.")
    config["model_type"], heads = "qwen3", config["num_attention_heads"]
    config.setdefault("num_key_value_heads", heads)
    config.setdefault("head_dim", config["hidden_size"] // heads)
    if "layer_types" not in config:
        kind = "sliding_attention" if config.get("use_sliding_window") else "full_attention"
        config["layer_types"] = [kind] * config["num_hidden_layers"]
    # transformers drops the window of a config that lacks this flag.
    config["use_sliding_window"] = "sliding_attention" in config["layer_types"]
    return config


def _checked(config: Config, target: Config, depths: list[int]) -> Config:
    config.setdefault("target_hidden_size", config["hidden_size"])
    config.setdefault("draft_vocab_size", config["vocab_size"])
    layers = target["num_hidden_layers"]
    for what, own, found in (
        ("hidden size", config["target_hidden_size"], target["hidden_size"]),
        ("vocabulary", config["vocab_size"], target["vocab_size"]),
        ("depth", config.get("num_target_layers", layers), layers),
    ):
        if own != found:
            raise StartupError(
                f"It is for a model with a {what} of {own}, and the target's is {found}. {_ADVICE}"
            )
    if not all(type(depth) is int and 0 <= depth <= layers for depth in depths):
        raise StartupError(
            f"It reads the inputs of layers {depths}, and the target has {layers}. {_ADVICE}"
        )
    if not 0 < config["draft_vocab_size"] <= config["vocab_size"]:
        raise StartupError(f"Its draft_vocab_size is not within the vocabulary. {_ADVICE}")
    return config | {"target_depths": depths}
