"""Opens the kind of checkpoint that a model's source names."""

from pathlib import Path

import torch

from core.layers import Model
from core.loading.dummy import DummyCheckpoint
from core.loading.pickled import PickledCheckpoint
from core.loading.pooling_head import CheckpointWithModules
from core.loading.shards import ShardedCheckpoint
from core.loading.source import ModelSource
from core.plugins import Registry
from core.weights import Checkpoint


def open_checkpoint(
    source: ModelSource, model: Model, registry: Registry, dtype: str
) -> Checkpoint:
    """Reads headers, and no weights. `dtype` is that of dummy weights."""
    naming = (model.optional_prefix, source.wrapped, model.other_names)
    if source.shards is None:
        return DummyCheckpoint(getattr(torch, dtype), *naming)
    paths = [Path(shard) for shard in source.shards]
    if source.container:
        checkpoint: Checkpoint = registry.load(registry.containers[source.container].load)(paths)
        return checkpoint
    if source.pooling and source.pooling.dense:
        return CheckpointWithModules(paths, len(source.pooling.dense), *naming)
    kind = PickledCheckpoint if paths[0].suffix == ".bin" else ShardedCheckpoint
    return kind(paths, *naming)
