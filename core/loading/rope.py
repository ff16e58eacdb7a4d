"""The rope settings of a config: how --hf-overrides changes them, and what length they allow.

`rope_parameters` holds either one set of parameters, or a set for each type of layer.
"""

from typing import Any

from core.errors import StartupError

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
"""These describe the trained rope. An override of the scaling keeps them unless it names them."""
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)


def override_config(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`config | overrides`, except that overriding one part of the rope keeps the others."""
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and _by_layer_type(rope):
        others = {key: value for key, value in overrides.items() if key not in _ROPE_KEYS}
        return config | others | {"rope_parameters": _override_layer_types(rope, overrides)}
    before = _split_base(config)
    after = before | _split_base(overrides)
    old, new = before.get("rope_scaling"), after.get("rope_scaling")
    if isinstance(old, dict) and "partial_rotary_factor" in old and isinstance(new, dict | None):
        scaling = dict(new or {"rope_type": "default"})
        scaling.setdefault("partial_rotary_factor", old["partial_rotary_factor"])
        if "partial_rotary_factor" in overrides:
            scaling["partial_rotary_factor"] = overrides["partial_rotary_factor"]
        after["rope_scaling"] = scaling
    return after


def max_positions(name: str, config: dict[str, Any], fallback: bool = False) -> int:
    """How many positions the model supports, as vLLM reads its config, or 0 if it does not say.

    The fallback runs transformers' dynamic rope, which cannot be cached past its trained length.
    """
    stated = (config.get(key) for key in _LENGTH_KEYS)
    trained = next((each for each in stated if isinstance(each, int) and each > 0), 0)
    rope, lengths = config.get("rope_parameters") or {}, [trained]
    # Command-R states its context so. Tokenizers use the same key, with 1e30 for no limit.
    if rope and isinstance(context := config.get("model_max_length"), int) and context < 1 << 31:
        lengths.append(context)
    if rope.get("rope_type") in ("linear", *(() if fallback else ["dynamic"])):
        if not isinstance(rope.get("factor"), int | float):
            raise StartupError(f"The rope scaling of {name} should hold numbers, not {rope}.")
        lengths.append(int(trained * rope["factor"]))
    for each in rope.values() if _by_layer_type(rope) else [rope]:
        if each and each.get("rope_type") == "yarn" and (factor := each.get("factor")):
            original = each.get("original_max_position_embeddings")
            if not isinstance(factor, int | float) or not isinstance(original, int):
                raise StartupError(f"The rope scaling of {name} should hold numbers, not {each}.")
            lengths.append(int(original * factor))
    return max(lengths)


def _by_layer_type(rope: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _override_layer_types(rope: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override that names no layer type is for the full-attention layers, as in transformers."""
    changes = overrides.get("rope_parameters") or overrides.get("rope_scaling") or {}
    if not isinstance(changes, dict):
        raise StartupError(f"--hf-overrides should give the rope as an object, not {changes!r}.")
    if changes and not _by_layer_type(changes):
        changes = {"full_attention": changes}
    if "rope_theta" in overrides:
        scaling = changes.get("full_attention") or rope.get("full_attention") or {}
        changes = changes | {"full_attention": scaling | {"rope_theta": overrides["rope_theta"]}}
    merged = dict(rope)
    for layer_type, change in changes.items():
        if layer_type not in rope or not isinstance(change, dict):
            raise StartupError(
                f"This model has rope parameters for each of {', '.join(rope)}. Name one in "
                f'--hf-overrides, as in {{"rope_parameters": {{"{next(iter(rope))}": {{...}}}}}}.'
            )
        old = rope[layer_type] or {}
        replaces_scaling = "rope_type" in change or "type" in change
        kept = {key: old[key] for key in old if key in _UNSCALED_KEYS or not replaces_scaling}
        merged[layer_type] = kept | change
    return merged


def _split_base(config: dict[str, Any]) -> dict[str, Any]:
    """Move the base out of `rope_parameters`, so that the base and the scaling are two keys."""
    config = dict(config)
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and ("rope_theta" in rope or "rope_type" in rope):
        scaling = dict(config.pop("rope_parameters"))
        config["rope_scaling"] = config.get("rope_scaling") or scaling
        if "rope_theta" in scaling:
            config["rope_theta"] = scaling.pop("rope_theta")
    return config
