"""Converts a model for pooling: a `Pooler` takes the place of its LM head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from core.errors import UnsupportedModelError, printable
from core.layers import Dense, Embedding, LMHead, Model
from core.layers.pooler import Pooler, TokenScore
from core.loading.pooling import Pooling
from core.loading.sentence_transformers import DenseModule
from core.loading.shards import ShardedCheckpoint, TensorInfo

_DENSE_ACTIVATIONS = {
    "Identity": "",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}


def add_pooler(model: Model, pooling: Pooling, hidden: int, last_stage: bool) -> None:
    """Attach a `Pooler` as `model.pooling`, on the last pipeline stage."""
    head: Sequence[nn.Module]
    if pooling.score_tokens:
        if pooling.encoder:
            raise UnsupportedModelError("An encoder has no LM head whose tokens could score.")
        head = [TokenScore(model.logits, pooling.score_tokens)]
    else:
        _drop_lm_head(model)
        own = pooling.has_own_classifier
        head = model.classifier(hidden, pooling.width) if own else [*map(_dense, pooling.dense)]
    if last_stage:
        model.pooling = Pooler(hidden, pooling.modes, head)


def _drop_lm_head(model: Model) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, LMHead):
            model.set_submodule(name, nn.Identity())
            model.unused_tensors += (f"{name}.*", "score.*")
        elif isinstance(module, Embedding):
            module.head.clear()


def _dense(module: DenseModule) -> Dense:
    activation = _DENSE_ACTIVATIONS.get(module.activation_function.rpartition(".")[2])
    if activation is None or module.use_residual:
        found = "a residual" if module.use_residual else printable(module.activation_function)
        raise UnsupportedModelError(
            f"The module {module.folder} has {found}. Core runs a Dense module that has no "
            f"residual, and one of {', '.join(_DENSE_ACTIVATIONS)}."
        )
    shape = (module.in_features, module.out_features)
    return Dense(f"{module.folder}.linear", *shape, bias=module.bias, activation=activation)


class CheckpointWithModules(ShardedCheckpoint):
    """A checkpoint whose last files belong to Dense modules. Those all name their tensors alike, so
    each name is prefixed with its module's folder."""

    def __init__(self, paths: Sequence[Path], modules: int, *naming: Any) -> None:
        self._module_files = paths[-modules:]
        super().__init__(paths, *naming)

    def _list(self, path: Path) -> Iterator[TensorInfo]:
        prefix = f"{path.parent.name}." if path in self._module_files else ""
        return (replace(info, key=prefix + info.key) for info in super()._list(path))
