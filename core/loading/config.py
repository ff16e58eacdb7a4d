"""Reads config.json into the decoder's config, as plain data.

A multimodal checkpoint is a wrapper: its config nests the decoder's under a key such as
`text_config`. Core serves that decoder, so the rest of Core sees one flat config.
"""

import logging
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from core.errors import StartupError, summarize
from core.loading.rope import override_config

if TYPE_CHECKING:
    from core.loading.repository import Repository

log = logging.getLogger(__name__)

Config = dict[str, Any]

_DECODER_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_PRODUCER_FILE = "hf_quant_config.json"
_IDENTITY_KEYS = ("architectures", "model_type", "auto_map")
"""These describe one level of a nested config, and never pass to another."""
_STANDARD_SIZES = ("num_hidden_layers", "hidden_size", "vocab_size")
"""Some of transformers' config classes compute these, and leave them out of `to_dict`."""


@dataclass(frozen=True)
class StoredConfig:
    """A checkpoint's config.json with --hf-overrides applied, before transformers' defaults."""

    name: str
    levels: list[Config]
    """The whole config, then each one nested in it, down to the decoder's."""
    quantization: Any
    original_keys: set[str]
    """The keys of every level, before the overrides."""

    @classmethod
    def read(cls, repository: "Repository", overrides: Config) -> "StoredConfig":
        name, stored = repository.name, repository.read_json("config.json")
        if stored is None:
            raise StartupError(f"{name} has no config.json. Name a model in transformers' format.")
        levels = _levels(_with_overrides(stored, overrides))
        known = {key for level in _levels(stored) for key in level}
        return cls(name, levels, _quantization(levels, repository), known)

    def warn_of_misspelt(self, overrides: Config) -> None:
        """A new key is fine, since configs omit defaults. One close to an existing key is not."""
        for key in {key for level in _levels(overrides) for key in level} - self.original_keys:
            if near := get_close_matches(key, self.original_keys, n=1, cutoff=0.9):
                log.warning("--hf-overrides adds %r, where config.json has %r.", key, near[0])

    def decoder(self) -> Config:
        """The decoder's config with transformers' defaults.

        For a wrapper, it also has the wrapper's whole config under `wrapper_config`.
        """
        try:
            config = self._decoder()
        except Exception as error:
            raise StartupError(
                f"The config of {self.name} is not valid: {summarize(error)}"
            ) from None
        quantization, parsed = self.quantization, config.get("quantization_config")
        if isinstance(quantization, dict) and isinstance(parsed, dict):
            quantization = parsed | quantization  # transformers moves some top-level keys into it
        return config | ({"quantization_config": quantization} if quantization else {})

    def _decoder(self) -> Config:
        stored = self.levels[0]
        parsed = _parse(stored)
        outer = _to_dict(parsed)
        # transformers nests the decoder's config for some wrappers that are stored flat.
        is_wrapper = len(self.levels) > 1 or "text_config" in parsed.sub_configs
        if not is_wrapper or stored.get("is_encoder_decoder"):
            return outer

        inner = parsed
        while key := next((k for k in _DECODER_KEYS if getattr(inner, k, None)), None):
            inner = getattr(inner, key)
            inner = _parse(inner) if isinstance(inner, dict) else inner  # an unknown wrapper
        decoder = _to_dict(inner)
        config = decoder | {"wrapper_config": outer}
        config["dtype"] = decoder.get("dtype") or outer.get("dtype")
        # transformers ties by the wrapper's flag. Older checkpoints have only the decoder's.
        config["tie_word_embeddings"] = bool(
            outer.get("tie_word_embeddings")
            or ("tie_word_embeddings" not in stored and decoder.get("tie_word_embeddings"))
        )
        if eos_ids := _stated_eos_ids(self.levels):
            config["eos_token_id"] = eos_ids
        return config


def _decoder_key(config: Config) -> str | None:
    return next((key for key in _DECODER_KEYS if isinstance(config.get(key), dict)), None)


def _levels(config: Config) -> list[Config]:
    key = _decoder_key(config)
    return [config, *(_levels(config[key]) if key else ())]


def _with_overrides(config: Config, overrides: Config) -> Config:
    """An override reaches the decoder whether it is given at the top or under the nested key."""
    key = _decoder_key(config)
    if not key or not isinstance(nested := overrides.get(key, {}), dict):
        return override_config(config, overrides)
    inner = {k: v for k, v in overrides.items() if k not in (key, *_IDENTITY_KEYS)} | nested
    outer = {k: v for k, v in overrides.items() if k in _IDENTITY_KEYS}
    # A key that both levels have changes in both, so that the wrapper's value cannot win.
    outer |= {k: v for k, v in inner.items() if k in config and k not in _IDENTITY_KEYS}
    return config | outer | {key: _with_overrides(config[key], inner)}


def _quantization(levels: list[Config], repository: "Repository") -> Any:
    """The quantisation settings, from whichever level or file has them. A null turns them off."""
    if stated := [each["quantization_config"] for each in levels if "quantization_config" in each]:
        found = next(filter(None, stated), None)
        if not isinstance(found, dict) or "quant_method" in found:
            return found
        return _by_producer(found) or _by_producer(repository.read_json(_PRODUCER_FILE)) or found
    for older in (level.get("compression_config") for level in levels):
        if isinstance(older, dict) and older.get("quant_method"):
            return older
    return _by_producer(repository.read_json(_PRODUCER_FILE))


def _by_producer(document: Config | None) -> Config | None:
    """Settings that name the tool that wrote them, which then serves as their `quant_method`."""
    document = document or {}
    settings, producer = document.get("quantization", document), document.get("producer")
    if not isinstance(settings, dict) or not settings.get("quant_algo"):
        return None
    method = producer.get("name") if isinstance(producer, dict) else document.get("quant_method")
    return settings | {"quant_method": method or settings["quant_algo"]}


def _stated_eos_ids(levels: list[Config]) -> list[Any]:
    """Those of every level. A class's default is left out: it may be an ordinary token here."""
    stated = (level.get("eos_token_id") for level in levels)
    ids = (each for ids in stated for each in (ids if isinstance(ids, list) else [ids]))
    return list(dict.fromkeys(each for each in ids if each is not None))


def _parse(stored: Config) -> Any:
    """Build transformers' config, which fills in the defaults."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    values = _with_infinities(stored)
    if (model_type := str(stored.get("model_type"))) in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type].from_dict(values)
    if borrowed := _type_of_architecture(stored):
        # A checkpoint may reuse a known architecture under a model type of its own.
        defaults = {"eos_token_id": None, "bos_token_id": None}
        return CONFIG_MAPPING[borrowed].from_dict(defaults | values)
    # The base class reads this attribute for a rope scaling, before it has set the config's keys.
    length = {key: values[key] for key in ("max_position_embeddings",) if key in values}
    unknown: Any = type("UnknownConfig", (PreTrainedConfig,), length)
    return unknown.from_dict(values)


def _type_of_architecture(stored: Config) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    named = stored.get("architectures")
    matches = [
        model_type
        for model_type, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if isinstance(named, list) and architecture in named
    ]
    return max(matches, key=len, default=None)  # `llama4_text`, not its wrapper `llama4`


def _to_dict(parsed: Any) -> Config:
    values = parsed.to_dict()
    values["model_type"] = parsed.model_type or values["model_type"]  # not the class's, if borrowed
    computed = [name for name in _STANDARD_SIZES if name not in values and hasattr(parsed, name)]
    return values | {name: getattr(parsed, name) for name in (*parsed.attribute_map, *computed)}


def _with_infinities(value: Any) -> Any:
    """A copy in which transformers' `{"__float__": "Infinity"}` is a number."""
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_infinities(each) for key, each in value.items()}
    return [_with_infinities(each) for each in value] if isinstance(value, list) else value
