"""Chooses a model's class and formats, as plain data, so that ranks need no transformers."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from core.errors import StartupError, UnsupportedModelError, printable
from core.loading.config import StoredConfig
from core.loading.pooling import (
    Pooling,
    dense_weights,
    describe_pooling,
    no_native_class,
    pooling_config,
)
from core.loading.quantization import choose_quantizer, choose_reader, with_config_file
from core.loading.refusal import Obstacles
from core.loading.rope import max_positions
from core.loading.vision import NO_TOWER, VisionSource, describe_vision
from core.plugins import Registry
from core.settings import DEFAULT_MODEL, EngineSettings

if TYPE_CHECKING:
    from core.loading.repository import Repository

log = logging.getLogger(__name__)

FALLBACK = "*"
"""The name of the model entry that is offered every architecture without one of its own."""

_NOT_GENERATIVE = re.compile(r"For\w*(Classification|Retrieval|QuestionAnswering|Embedding)$")


class ModelSource(Struct, frozen=True):
    """What the front end tells the ranks about a model: its config, formats and files."""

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
    """Set for a hub model. A rank downloads missing shards once it knows that the model fits."""
    fallback: bool = False
    container: str | None = None
    """The plugin's container that the shards are in. None for transformers' own files."""
    hub_name: str | None = None
    """The repository that `commit` belongs to."""
    pooling: Pooling | None = None
    """Set if the model embeds or classifies, and does not generate."""
    vision: VisionSource | str = NO_TOWER
    """How it takes images, or else the reason why it takes none."""
    drafter: "ModelSource | None" = None
    """The checkpoint that --speculative-config names."""
    draft_method: str | None = None
    """In a drafter's source: the name of its `DrafterEntry`."""

    @property
    def wrapped(self) -> bool:
        """Whether the model is the decoder of a multimodal checkpoint."""
        return "wrapper_config" in self.config


def open_repository(settings: EngineSettings, registry: Registry) -> "Repository":
    from core.loading.container import open_model

    if not settings.model:
        log.info("No model was named, so this is %s. Choose another with --model.", DEFAULT_MODEL)
    if settings.trust_remote_code:
        log.info("--trust-remote-code has no effect: Core never runs a checkpoint's code.")
    return open_model(settings.model or DEFAULT_MODEL, settings, registry)


def describe_model(
    repository: "Repository",
    settings: EngineSettings,
    registry: Registry,
    obstacles: Obstacles | None = None,
) -> ModelSource:
    """Read and check the config, before any weights are downloaded.

    A refusal names all that is wrong at once, with any `obstacles` that the caller has found.
    """
    repository.refuse_adapter()
    name, stored = repository.name, StoredConfig.read(repository, settings.hf_overrides)
    stored.warn_of_misspelt(settings.hf_overrides)
    if stored.quantization or not any("quantization_config" in each for each in stored.levels):
        quantization = with_config_file(stored.quantization, repository, registry)
        stored = replace(stored, quantization=quantization)
    obstacles, source = obstacles or Obstacles(name), None
    with obstacles.checking():
        source = _describe_decoder(repository, stored, settings, registry, obstacles)
    reader = obstacles.check(choose_reader, name, stored.quantization, registry)
    quantizer = obstacles.check(choose_quantizer, name, stored.quantization, settings, registry)
    if source:
        formats = {"reader": reader, "quantizer": quantizer}
        source = structs.replace(source, **formats, container=repository.container)
        if obstacles:
            # No rank will start and find the rest. This needs torch, so it is done only now.
            from core.loading.build_check import add_build_obstacles

            add_build_obstacles(obstacles, source, settings, registry)
    obstacles.refuse()
    assert source
    return source


def _describe_decoder(
    repository: "Repository",
    stored: StoredConfig,
    settings: EngineSettings,
    registry: Registry,
    obstacles: Obstacles,
) -> ModelSource:
    """The model's class, config and length. An obstacle that leaves these unknown is raised."""
    name, named = stored.name, _architectures(stored.levels[0])
    if not registry.models.keys() & named and (
        why := next(filter(None, map(registry.why_unsupported, named)), None)
    ):
        raise UnsupportedModelError(why)
    config = stored.decoder()
    if pooling := describe_pooling(repository, config, settings, registry):
        config = pooling_config(config, pooling, registry)
    architecture, fallback = _choose_architecture(name, config, settings, registry, obstacles)
    if pooling and fallback:
        raise no_native_class(name, architecture, registry)
    wrapper = config.get("wrapper_config")
    if wrapper and not fallback and architecture in _architectures(wrapper):
        config = wrapper | config  # a class written for the wrapper may read the wrapper's keys
    if not fallback:  # transformers drops some keys that it does not implement
        config["dropped_keys"] = {k: v for k, v in stored.levels[-1].items() if k not in config}
    if fallback or wrapper:
        config["architectures"] = [architecture]
    if fallback and not isinstance(config.get("vocab_size"), int):
        raise UnsupportedModelError(
            f"{name} is a {printable(architecture)}, which no plugin provides and no fallback "
            "can run: its config has no vocab_size. Choose a model that generates text, or "
            f"install a plugin for it.{registry.faults()}"
        )

    wanted = settings.max_model_len
    max_len = max_positions(name, config, fallback) or wanted or 2048
    if not fallback and (reserved := registry.models[architecture].reserved_positions):
        max_len -= reserved(config)
    if wanted and wanted > max_len:
        stretch = ", or extend the model's rope scaling with --hf-overrides"
        beyond = f"--max-model-len {wanted} is beyond the {max_len} positions that {name} knows."
        advice = f"Lower it{stretch if config.get('rope_parameters') else ''}."
        obstacles.add(StartupError(f"{beyond} {advice}"))
    max_len = min(wanted or (pooling and pooling.max_len) or max_len, max_len)
    return ModelSource(
        name, architecture, config, max_len, None, None, fallback=fallback, pooling=pooling
    )


def with_weights(source: ModelSource, repository: "Repository") -> ModelSource:
    """The same source with its shards, which need not be downloaded yet, pinned to their commit."""
    paths = [*repository.weights(), *dense_weights(source.pooling, repository)]
    shards, snapshot = [str(path) for path in paths], repository.snapshot
    hub_name = snapshot.name if snapshot else None
    return structs.replace(source, shards=shards, commit=repository.commit, hub_name=hub_name)


def with_vision(
    source: ModelSource, repository: "Repository", settings: EngineSettings, registry: Registry
) -> ModelSource:
    """The same source with its vision tower, if it has one that can be served."""
    return structs.replace(source, vision=describe_vision(source, repository, settings, registry))


def without_missing_shards(source: ModelSource) -> ModelSource:
    """The same source, with dummy weights in place of those that are still to be downloaded."""
    missing = source.commit and not all(Path(shard).exists() for shard in source.shards or ())
    drafter = source.drafter and without_missing_shards(source.drafter)
    return structs.replace(source, shards=None if missing else source.shards, drafter=drafter)


def download_weights(source: ModelSource, settings: EngineSettings) -> ModelSource:
    """Fetch the shards into this host's cache, from the commit that the front end resolved."""
    from core.loading.hub import Snapshot

    if source.drafter:
        source = structs.replace(source, drafter=download_weights(source.drafter, settings))
    if not (source.hub_name and source.commit and source.shards):
        return source
    hub = Snapshot(source.hub_name, settings.download_dir, settings.download_timeout, source.commit)
    files = (shard.rpartition(f"/snapshots/{source.commit}/")[2] for shard in source.shards)
    paths = [hub.folder / file for file in files]
    hub.fetch(paths)
    return structs.replace(source, shards=[str(path) for path in paths])


def with_formats(source: ModelSource, settings: EngineSettings, registry: Registry) -> ModelSource:
    """The same source with the weight formats that other settings ask for."""
    config = source.config.get("quantization_config")
    reader = choose_reader(source.name, config, registry)
    quantizer = choose_quantizer(source.name, config, settings, registry)
    return structs.replace(source, reader=reader, quantizer=quantizer)


def describe_without_download(settings: EngineSettings, registry: Registry) -> ModelSource:
    """Describe the model with its real shards if they are all on disk, else with dummy weights."""
    from core.loading.drafter import with_drafter

    repository = open_repository(settings.model_copy(update={"load_format": "dummy"}), registry)
    source, shards = describe_model(repository, settings, registry), repository.shards()
    source = with_vision(source, repository, settings, registry)
    source = with_drafter(source, repository, settings, registry, download=False)
    if settings.load_format != "dummy" and shards:
        shards += dense_weights(source.pooling, repository)
        if all(path.exists() for path in shards):
            return structs.replace(source, shards=[str(path) for path in shards])
    return source


def _architectures(config: dict[str, Any]) -> list[str]:
    """Those that a config names, or else the causal language model of its type."""
    named = config.get("architectures") or _causal_architecture(config)
    return [str(each) for each in (named if isinstance(named, list) else [named]) if each]


def _causal_architecture(config: dict[str, Any]) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type")))


def _choose_architecture(
    name: str,
    config: dict[str, Any],
    settings: EngineSettings,
    registry: Registry,
    obstacles: Obstacles,
) -> tuple[str, bool]:
    """The architecture to build, and whether the fallback builds it.

    A wrapper with no entry of its own is served by the class of its decoder.
    """
    wrapper = config.get("wrapper_config")
    candidates = _architectures(wrapper or config)
    if wrapper and candidates and _NOT_GENERATIVE.search(candidates[0]):
        wrapper = None
    if wrapper:
        candidates += [*_architectures(config), *filter(None, [_causal_architecture(config)])]
    if not candidates:
        raise StartupError(f'The config.json of {name} names no "architectures". Add the key.')
    # transformers can build a decoder only as its own class for the type, or inside its wrapper.
    wanted = (wrapper and _causal_architecture(config)) or candidates[0]
    native = sorted(registry.models.keys() - {FALLBACK})
    if settings.model_impl == "transformers":
        if FALLBACK not in registry.models:
            raise StartupError(
                "--model-impl transformers needs a plugin that provides the fallback, and none is "
                f"loaded. Enable it, or drop the flag.{registry.faults()}"
            )
        return wanted, True
    for candidate in candidates:
        if candidate in native:
            return candidate, False
    wheel = next(filter(None, (registry.wheel_for("model", each) for each in candidates)), None)
    can_fall_back = FALLBACK in registry.models and not wheel
    if can_fall_back and settings.model_impl == "auto":
        if faults := registry.faults():
            log.warning("No plugin that works provides %s.%s", printable(wanted), faults)
        return wanted, True
    fix = f"the {wheel} wheel" if wheel else "a plugin for it"
    if can_fall_back:
        fix += f", or drop --model-impl {settings.model_impl}"
    missing = StartupError(
        f"{name} is a {printable(wanted)}, which no installed plugin provides; there are "
        f"{', '.join(native)}. Install {fix}.{registry.faults()}"
    )
    if not can_fall_back:
        raise missing
    obstacles.add(missing)  # and go on, to see whether the fallback would run it
    return wanted, True
