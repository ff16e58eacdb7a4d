"""Finds the checkpoint that --speculative-config names, and checks that it suits the target.

It runs in the front end, before any weights are downloaded, and imports no torch.
"""

from dataclasses import replace
from typing import Any

from msgspec import structs
from tokenizers import Tokenizer

from core.errors import StartupError, printable, suggest, summarize
from core.loading.config import StoredConfig
from core.loading.container import open_model
from core.loading.quantization import choose_quantizer, choose_reader, with_config_file
from core.loading.repository import Repository
from core.loading.source import ModelSource, describe_model, with_weights
from core.plugins import DrafterEntry, Registry
from core.settings import EngineSettings

_MOST_PADDING = 1024
"""How far the sizes of two vocabularies may differ, if they only pad one tokenizer differently."""


def with_drafter(
    target: ModelSource,
    files: Repository,
    settings: EngineSettings,
    registry: Registry,
    download: bool = True,
) -> ModelSource:
    """The target's source, with its drafter's if that has a checkpoint.

    Without `download`, a drafter whose weights are not on disk gets dummy ones.
    """
    if not (config := settings.speculative_config):
        return target
    entry = _entry(config.method, registry) if config.method else None
    if entry and not entry.has_checkpoint:
        if config.model not in (None, target.name):
            raise StartupError(f'--speculative-config: "{entry.name}" takes no "model". Drop it.')
        return target
    if not config.model:
        raise StartupError(
            f'--speculative-config: "{config.method}" needs a "model", the name or folder of the '
            "drafter's checkpoint."
        )

    own = drafter_settings(settings).model_copy(update={"speculative_config": None})
    real = settings.load_format != "dummy"
    try:
        place = own if download else own.model_copy(update={"load_format": "dummy"})
        repository = open_model(config.model, place, registry)
        stored = StoredConfig.read(repository, {})
        entry = _recognize(entry, stored.levels[0], registry)
        if entry.load_model:
            source = _describe_head(entry, stored, repository, target, own, registry)
        else:
            source = _describe_language_model(repository, target, own, registry)
            if not settings.skip_tokenizer_init:
                _check_tokenizers(files, repository)
        shards = repository.shards()
        if real and (download or (shards and all(path.exists() for path in shards))):
            source = with_weights(source, repository)
    except StartupError as error:
        raise unsuitable(config.model, error) from None
    return structs.replace(target, drafter=structs.replace(source, draft_method=entry.name))


def drafter_settings(settings: EngineSettings) -> EngineSettings:
    """The settings for the drafter's checkpoint, without those that describe the target's."""
    config = settings.speculative_config
    assert config
    own = config.model_dump(include={"model", "revision", "quantization"})
    own["quantize_head"] = settings.quantize_head and bool(config.quantization)
    own |= {"hf_overrides": {}, "max_model_len": None, "language_model_only": True}
    return settings.model_copy(update=own | {"enable_lora": False})


def unsuitable(name: str, error: StartupError) -> StartupError:
    return StartupError(f"--speculative-config cannot draft with {name}. {error}")


def _entry(method: str, registry: Registry) -> DrafterEntry:
    if method not in (known := registry.drafters):
        raise StartupError(
            f"--speculative-config has the method {method!r}, which no installed plugin provides; "
            f"there are {', '.join(sorted(known))}.{suggest(method, known)}{registry.faults()}"
        )
    return known[method]


def _recognize(
    wanted: DrafterEntry | None, config: dict[str, Any], registry: Registry
) -> DrafterEntry:
    """The method that a checkpoint is for, which must be the `wanted` one if that is given."""
    found = [e for e in registry.drafters.values() if e.recognizes and e.recognizes(config)]
    if not wanted:
        return found[0] if found else registry.drafters["draft_model"]
    if wanted in found or not (found or wanted.recognizes):
        return wanted
    if found:
        raise StartupError(f'It is a checkpoint for "method": "{found[0].name}". Use that method.')
    raise StartupError(
        f'It is no checkpoint for "{wanted.name}": its config.json has the architectures '
        f"{printable(str(config.get('architectures')))}. For an ordinary language model, use "
        '"method": "draft_model".'
    )


def _describe_head(
    entry: DrafterEntry,
    stored: StoredConfig,
    repository: Repository,
    target: ModelSource,
    settings: EngineSettings,
    registry: Registry,
) -> ModelSource:
    """Describe a drafter that was trained for its target, and whose class the entry names."""
    name, config = stored.name, stored.levels[0]
    if entry.read_config:
        try:
            config = registry.load(entry.read_config)(config, target.config)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise StartupError(f"Its config.json is not valid: {summarize(error)}") from None
    quantization = with_config_file(stored.quantization, repository, registry)
    config = replace(stored, levels=[config], quantization=quantization).decoder()
    reader = choose_reader(name, quantization, registry)
    quantizer = choose_quantizer(name, quantization, settings, registry)
    return ModelSource(name, f"{entry.name} drafter", config, target.max_len, reader, quantizer)


def _describe_language_model(
    repository: Repository, target: ModelSource, settings: EngineSettings, registry: Registry
) -> ModelSource:
    source = describe_model(repository, settings, registry)
    if source.fallback and not target.fallback:
        raise StartupError(
            f"It is a {printable(source.architecture)}, which has no native class, and the target "
            'has one. Choose a family that `core plugins` lists, or use "method": "ngram".'
        )
    if source.pooling:
        raise StartupError("It embeds or classifies text. Choose a model that generates.")
    own, wanted = source.config["vocab_size"], target.config["vocab_size"]
    if abs(own - wanted) > _MOST_PADDING:
        raise StartupError(
            f"It has {own} tokens, and the target {wanted}. Choose a model with the target's "
            "tokenizer."
        )
    # Rotary positions go on beyond those that it was trained on, and only its drafts get worse.
    if source.max_len < target.max_len and not source.config.get("rope_parameters"):
        raise StartupError(
            f"It knows {source.max_len} positions, and the target {target.max_len}. Use "
            f"--max-model-len {source.max_len}."
        )
    return source


def _check_tokenizers(target: Repository, drafter: Repository) -> None:
    """Added tokens are left out: a fine-tune often renames a few, and still drafts well."""
    ours, theirs = _vocabulary(target), _vocabulary(drafter)
    shared = ours.keys() & theirs.keys()
    if differing := [index for index in shared if ours[index] != theirs[index]]:
        index = min(differing)
        raise StartupError(
            f"Its tokenizer differs from the target's in {len(differing)} tokens: id {index} is "
            f"{theirs[index]!r}, and not {ours[index]!r}. Choose a model with the target's "
            "tokenizer."
        )


def _vocabulary(repository: Repository) -> dict[int, str]:
    """The ordinary tokens by id, or none if the model has no tokenizer.json."""
    if not (path := repository.tokenizer_folder() / "tokenizer.json").exists():
        return {}
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"Cannot read {path}: {summarize(error)}") from None
    added = tokenizer.get_added_tokens_decoder()
    return {index: token for token, index in tokenizer.get_vocab().items() if index not in added}
