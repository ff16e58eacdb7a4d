"""Reads a model's config into plain data, so that the engine never has to import transformers."""

import logging
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from core.errors import StartupError, printable, suggest, summarize
from core.plugins import Registry
from core.settings import DEFAULT_MODEL, EngineSettings

if TYPE_CHECKING:
    from core.loading.repository import Repository

log = logging.getLogger(__name__)

FALLBACK = "*"
"""The name of the model entry that is offered every architecture without one of its own."""

_DEEPSEEK = [f"Deepseek{version}ForCausalLM" for version in ("V2", "V3", "V32")]


class ModelSource(Struct, frozen=True):
    name: str
    architecture: str
    config: dict[str, Any]
    max_len: int
    reader: str | None
    quantizer: str | None
    """The weight formats that read a quantised checkpoint, and that quantise at load."""
    shards: list[str] | None = None
    """None for dummy weights."""
    commit: str | None = None
    """If they come from the hub. A rank that lacks them downloads them, once it knows they fit."""
    fallback: bool = False


def open_repository(settings: EngineSettings) -> "Repository":
    from core.loading.repository import Repository

    if not settings.model:
        log.info("No model was named, so this is %s. Choose another with --model.", DEFAULT_MODEL)
    if settings.trust_remote_code:
        log.info("--trust-remote-code has no effect: Core never runs a checkpoint's code.")
    return Repository(settings.model or DEFAULT_MODEL, settings.revision, settings.download_dir)


def describe_model(
    repository: "Repository", settings: EngineSettings, registry: Registry
) -> ModelSource:
    """All that the config says, checked before any weights are downloaded."""
    name, raw = repository.name, repository.read_json("config.json")
    if raw is None:
        raise StartupError(f"{name} has no config.json. Name a model in transformers' format.")
    _warn_of_misspelt_overrides(raw, settings)
    raw = _split_rope(raw) | _split_rope(settings.hf_overrides)
    architecture, fallback = _architecture(name, raw, settings, registry)
    formats = _formats(name, raw.get("quantization_config"), settings, registry)
    config = _with_defaults(name, raw)
    if fallback:
        config["architectures"] = [architecture]
        if not isinstance(config.get("vocab_size"), int):
            raise StartupError(
                f"{name} is a {printable(architecture)}, which no plugin provides and no fallback "
                "can run: its config has no vocab_size"
                f"{', as it is multimodal' if 'text_config' in config else ''}. Choose a "
                f"decoder-only text model, or install a plugin for it.{registry.faults()}"
            )

    max_len = _positions(name, config) or settings.max_model_len or 2048
    if (settings.max_model_len or 0) > max_len:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is beyond the {max_len} positions that "
            f"{name} knows. Lower it, or extend the model's rope scaling with --hf-overrides."
        )
    max_len = settings.max_model_len or max_len
    return ModelSource(name, architecture, config, max_len, *formats, fallback=fallback)


def download_weights(source: ModelSource, settings: EngineSettings) -> ModelSource:
    from core.loading.repository import Repository

    repository = Repository(source.name, settings.revision, settings.download_dir, source.commit)
    return structs.replace(source, shards=[str(path) for path in repository.download_weights()])


def with_formats(source: ModelSource, settings: EngineSettings, registry: Registry) -> ModelSource:
    """As it would be under other settings."""
    config = source.config.get("quantization_config")
    reader, quantizer = _formats(source.name, config, settings, registry)
    return structs.replace(source, reader=reader, quantizer=quantizer)


def describe_at_hand(settings: EngineSettings, registry: Registry) -> ModelSource:
    """Weights that are at hand say how they are stored. None are downloaded just for that."""
    repository = open_repository(settings)
    source, shards = describe_model(repository, settings, registry), repository.shards()
    if settings.load_format != "dummy" and shards and all(path.exists() for path in shards):
        return structs.replace(source, shards=[str(path) for path in shards])
    return source


def _warn_of_misspelt_overrides(raw: dict[str, Any], settings: EngineSettings) -> None:
    """A new key is fine, since configs leave defaults out; one that is nearly an old key is not."""
    for key in settings.hf_overrides.keys() - raw.keys():
        if near := get_close_matches(key, raw, n=1, cutoff=0.9):
            log.warning("--hf-overrides adds %r, where config.json has %r.", key, near[0])


def _positions(name: str, config: dict[str, Any]) -> int:
    """How many the model knows, or 0 if its config does not say."""
    rope, stretched = config.get("rope_parameters") or {}, 0
    if rope.get("rope_type") == "yarn" and (factor := rope.get("factor")):
        original = rope["original_max_position_embeddings"]
        if not isinstance(factor, int | float) or not isinstance(original, int):
            raise StartupError(f"The rope scaling of {name} should hold numbers, not {rope}.")
        stretched = int(original * factor)
    return max(config.get("max_position_embeddings") or 0, stretched)


def _split_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Keep the base apart from the scaling, so that overriding one cannot reset the other."""
    config = dict(config)
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and ("rope_theta" in rope or "rope_type" in rope):
        scaling = dict(config.pop("rope_parameters"))
        config["rope_scaling"] = config.get("rope_scaling") or scaling
        if "rope_theta" in scaling:
            config["rope_theta"] = scaling.pop("rope_theta")
    return config


def _architecture(
    name: str, raw: dict[str, Any], settings: EngineSettings, registry: Registry
) -> tuple[str, bool]:
    """And whether it goes to the fallback."""
    named = raw.get("architectures")
    if not named:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        named = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(raw.get("model_type")))
    if not named:
        raise StartupError(f'The config.json of {name} names no "architectures". Add the key.')
    candidates = [str(each) for each in named] if isinstance(named, list) else [str(named)]
    first, native = candidates[0], sorted(registry.models.keys() - {FALLBACK})
    if settings.model_impl == "transformers":
        if FALLBACK not in registry.models:
            raise StartupError(
                "--model-impl transformers needs the models_common plugin, which is not at work. "
                f"Enable it, or drop the flag.{registry.faults()}"
            )
        return first, True
    for candidate in candidates:
        if candidate in native:
            return candidate, False
    if FALLBACK in registry.models and settings.model_impl == "auto" and first not in _DEEPSEEK:
        if faults := registry.faults():
            log.warning("No plugin that works provides %s.%s", printable(first), faults)
        return first, True
    fix = "the core-llm-deepseek wheel" if first in _DEEPSEEK else "a plugin for it"
    if FALLBACK in registry.models and first not in _DEEPSEEK:
        fix += f", or drop --model-impl {settings.model_impl}"
    raise StartupError(
        f"{name} is a {printable(first)}, which no installed plugin provides; there are "
        f"{', '.join(native)}. Install {fix}.{registry.faults()}"
    )


def _formats(
    name: str, config: Any, settings: EngineSettings, registry: Registry
) -> tuple[str | None, str | None]:
    readers = {key: each.reads for key, each in registry.quant_formats.items() if each.reads}
    makers = {key: each.makes for key, each in registry.quant_formats.items() if each.makes}
    absent = f"For fp8, MXFP4 and fpX, install the core-llm-quant-fp wheel.{registry.faults()}"
    method = (
        str(config.get("quant_method") if isinstance(config, dict) else config) if config else None
    )
    if method and method not in readers:
        advice = f"It reads {', '.join(readers)}. Or use the unquantised model, with -q."
        raise StartupError(
            f"The weights of {name} are quantised with {method!r}, which this installation cannot "
            f"read. {advice if readers else absent}"
        )
    wanted = settings.quantization
    if wanted and wanted != method and wanted not in makers:
        advice = f"It can make {', '.join(makers)}.{suggest(wanted, makers)}"
        raise StartupError(
            f"-q {wanted} is not what {name} is stored in, nor a format that this installation can "
            f"make. {advice if makers else absent}"
        )
    options = (settings.quantize_head, settings.quant_exp_bits, settings.deepspeed_fp_bits)
    if any(options) and wanted not in makers:
        raise StartupError(
            "--quantize-head, --quant-exp-bits and --deepspeed-fp-bits need a format. Add -q."
        )
    return readers.get(method or ""), makers.get(wanted or "")


def _with_defaults(name: str, raw: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    model_type = str(raw.get("model_type"))
    kind = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    try:
        config = kind.from_dict(_with_infinities(raw))
        aliases = {alias: getattr(config, alias) for alias in config.attribute_map}
        return config.to_dict() | aliases
    except Exception as error:
        raise StartupError(f"The config of {name} is not valid: {summarize(error)}") from None


def _with_infinities(value: Any) -> Any:
    """A copy, in which transformers' `{"__float__": "Infinity"}` is a number."""
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_infinities(each) for key, each in value.items()}
    return [_with_infinities(each) for each in value] if isinstance(value, list) else value
