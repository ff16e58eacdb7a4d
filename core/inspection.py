"""A model's files and matrices, for commands that work on checkpoints without running them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from core.loading.config import StoredConfig
from core.loading.model import PlannedModel
from core.loading.pooling import dense_weights
from core.loading.sentence_transformers import read_pipeline
from core.loading.source import describe_model, open_repository
from core.parallel.layout import Groups
from core.platforms.reference import ReferencePlatform
from core.plugins import Registry
from core.settings import EngineSettings, ModelSettings
from core.weights import Packing, Part, WeightFormat


@dataclass(frozen=True)
class Inspection:
    """A checkpoint that has been checked against its model, ready to be read part by part."""

    folder: Path
    format: WeightFormat
    """Reads the parts as serving with these settings would, before any device's conversions."""
    parts: dict[Part, Packing]
    config: dict[str, Any] = field(default_factory=dict)
    """config.json with --hf-overrides applied."""
    module_folders: list[str] = field(default_factory=list)
    """The subfolders of sentence-transformers' modules. The names of their tensors begin with
    the folder's name and a dot."""


def inspect_model(model: ModelSettings, registry: Registry) -> Inspection:
    """Download the model if need be, and check it. No weight is read."""
    settings = EngineSettings.create(**model.model_dump(include=set(ModelSettings.model_fields)))
    repository = open_repository(settings, registry)
    source = describe_model(repository, settings, registry)
    shards, dense = repository.download_weights(), dense_weights(source.pooling, repository)
    if dense and repository.snapshot:
        repository.snapshot.fetch(dense)
    source = replace(source, shards=[str(path) for path in (*shards, *dense)])
    context = PlannedModel.build(source, ReferencePlatform(settings), registry, Groups()).context
    config = StoredConfig.read(repository, settings.hf_overrides).levels[0]
    folder = repository.tokenizer_folder() if repository.container else repository.folder
    pipeline = read_pipeline(repository) if source.pooling else None
    modules = [name for name in pipeline.folders if (folder / name).is_dir()] if pipeline else []
    return Inspection(folder, context.format, context.parts, config, modules)
