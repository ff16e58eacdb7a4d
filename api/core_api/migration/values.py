"""Translations of the flags whose verdict depends on their value."""

from collections.abc import Mapping
from typing import Any

from core.errors import StartupError
from core_api.migration.verdicts import Settings, Translate, as_object

_OTHER_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer", "pt", "hf", "gguf")
_DRAFT_TUNING = (
    *("enforce_eager", "draft_tensor_parallel_size", "moe_backend", "attention_backend"),
    *("max_model_len", "disable_padded_drafter_batch", "use_local_argmax_reduction"),
    *("draft_sample_method", "index_share_for_mtp_iteration", "disable_by_batch_size"),
    *("num_speculative_tokens_per_batch_size", "enable_adaptive_verification"),
)


def renaming(name: str, names: Mapping[str, Any], refusals: Mapping[str, str] = {}) -> Translate:
    """Give a setting's values Core's names. Any other value is left for the setting to judge."""

    def translate(value: Any) -> Settings:
        if reason := refusals.get(str(value)):
            raise StartupError(reason)
        return {name: names.get(str(value), value)}

    return translate


load_format = renaming(
    "load_format",
    dict.fromkeys(_OTHER_LOADERS, "auto"),
    {
        "mistral": "Mistral's own format is not read. Drop it to use the model's other files.",
        "bitsandbytes": "bitsandbytes is not supported. Quantise at load with -q.",
    },
)


def generation_config(value: Any) -> Settings:
    if value not in ("auto", "none", "vllm"):
        raise StartupError(
            "It takes auto, vllm or none. Give other defaults with --override-generation-config."
        )
    return {"generation_config": value}


def speculative_config(value: Any) -> Settings:
    if not isinstance(value, str | dict):
        return {"speculative_config": value}
    given = as_object(value)
    config = {key.replace("-", "_"): each for key, each in given.items()}
    config = {key: each for key, each in config.items() if key not in _DRAFT_TUNING}
    if config.get("model") in ("ngram", "[ngram]") or config.get("method") == "ngram_gpu":
        config.pop("model", None)
        config["method"] = "ngram"
    if str(config.get("method")).endswith("mtp"):
        config.setdefault("num_speculative_tokens", 1)
    return {"speculative_config": value if config == given else config}


def in_object(name: str, key: str, *, parsed: bool = False) -> Translate:
    """The value is one key of the object `name`. If `parsed`, it is an object itself."""
    return lambda value: {name: {key: as_object(value) if parsed else value}}


def rope_theta(value: Any) -> Settings:
    try:
        return {"hf_overrides": {"rope_theta": float(value)}}
    except (TypeError, ValueError):
        raise StartupError(f"It should be a number, not {value!r}.") from None


def graph_mode(value: Any) -> Settings:
    return {"enforce_eager": True} if str(value).upper() in ("NONE", "0") else {}


def compilation_config(value: Any) -> Settings:
    is_object = isinstance(value, dict) or str(value).lstrip().startswith("{")
    return graph_mode(as_object(value).get("cudagraph_mode", "")) if is_object else {}


def structured_outputs_config(value: Any) -> Settings:
    config = as_object(value)
    parser = config.pop("reasoning_parser", None)
    if asked := [key for key, each in config.items() if each and key != "backend"]:
        raise StartupError(
            f"{', '.join(asked)} is not supported for a whole server. A request's "
            "structured_outputs takes disable_any_whitespace."
        )
    return {"reasoning_parser": parser} if parser else {}


def reasoning_config(value: Any) -> Settings:
    config = as_object(value)
    parser = config.pop("reasoning_parser", None)
    if any(config.values()):
        raise StartupError("The markers of reasoning come from --reasoning-parser alone.")
    return {"reasoning_parser": parser} if parser else {}


def online_quantization(value: Any) -> Settings:
    config = as_object(value)
    formats = {"ptpc_fp8": "fp8", "mxfp4": "mxfp4"}
    whole = formats.get(str(config.pop("global_quant_config", None)))
    if not whole or any(config.values()):
        raise StartupError(
            "Formats for single layers are not supported. Use -q for the whole model."
        )
    return {"quantization": whole}
