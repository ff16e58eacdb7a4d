"""Turns a weight update, from tensors or a folder, into files that every rank can read."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import structs
from safetensors import SafetensorError, safe_open

from core.engine.weight_files import FileStamp, stamp_weights
from core.errors import CoreError, summarize
from core.ipc.leftovers import temporary_folder
from core.loading.repository import Repository
from core.loading.source import ModelSource, describe_model
from core.plugins import Registry
from core.settings import EngineSettings
from core.settings.text import expand

if TYPE_CHECKING:
    from torch import Tensor

Weights: TypeAlias = "str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"

_SHARD_BYTES = 1 << 30
_CONFIG_KEYS = (
    *("model_type", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("hidden_act", "rms_norm_eps", "rope_parameters", "sliding_window", "layer_types"),
    "num_experts_per_tok",
)
"""These change what a model computes, and need not change the shape of any tensor."""


@dataclass(frozen=True)
class UpdateFiles:
    """The files of one update."""

    stamps: list[FileStamp]
    names: frozenset[str] | None
    """The tensors in them, or None for PyTorch's files, which only the ranks can read."""
    identity: bytes
    """It differs for different weights. With --kv-transfer-config, it is equal for equal files."""
    folder: "tempfile.TemporaryDirectory[str] | None" = None

    def delete(self) -> None:
        """Delete the files, unless they are the user's."""
        if self.folder:
            self.folder.cleanup()


def open_update(
    weights: Weights, source: ModelSource, settings: EngineSettings, registry: Registry
) -> UpdateFiles:
    if isinstance(weights, str | os.PathLike):
        paths = _find_shards(os.fspath(weights), source, settings, registry)
        return UpdateFiles(_stamp(source, paths), _read_names(paths), _identify(paths, settings))
    if not isinstance(weights, Iterable):
        raise CoreError(f"It is a {type(weights).__name__}. Pass a folder, or a state_dict().")
    folder = temporary_folder("core-weights-")
    try:
        paths, names = _write_shards(weights, Path(folder.name))
        return UpdateFiles(
            _stamp(source, paths), frozenset(names), _identify(paths, settings), folder
        )
    except BaseException:
        folder.cleanup()
        raise


def _stamp(source: ModelSource, paths: list[Path]) -> list[FileStamp]:
    update = structs.replace(source, shards=[*map(str, paths)], commit=None, drafter=None)
    return stamp_weights(update, [])


def _identify(paths: list[Path], settings: EngineSettings) -> bytes:
    """Hashing takes about as long as loading, so it is done only if another server must agree."""
    if not settings.kv_transfer_config:
        return secrets.token_bytes(32)
    digests = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digests.update(hashlib.file_digest(file, "sha256").digest())
    return digests.digest()


def _read_names(paths: list[Path]) -> frozenset[str] | None:
    if paths[0].suffix != ".safetensors":
        return None
    names = set[str]()
    for path in paths:
        try:
            with safe_open(path, framework="numpy") as file:
                names.update(file.keys())
        except (OSError, SafetensorError) as error:
            raise CoreError(
                f"{path} is truncated or damaged ({summarize(error)}). Update only once the "
                "trainer has finished saving."
            ) from None
    return frozenset(names)


def _find_shards(
    name: str, source: ModelSource, settings: EngineSettings, registry: Registry
) -> list[Path]:
    """Return the weight files of a folder, unless its config shows it to be another model's."""
    if not (name and os.path.isdir(folder := expand(name))):  # noqa: PTH112 (it never raises)
        raise CoreError(f"There is no folder {name[:300]!r}. Check the path.")
    repository = Repository(str(folder.absolute()), None, None)
    repository.refuse_adapter()
    if not (shards := repository.shards()):
        raise CoreError(f"{name} has no .safetensors files and no pytorch_model.bin.")
    if "config.json" in repository.files():
        new = describe_model(repository, settings, registry)
        if new.reader != source.reader:
            raise CoreError(
                f"{name} is not quantised as {source.name} is. To serve full-precision updates "
                "quantised, start from the full-precision model with -q."
            )
        for key in _CONFIG_KEYS:
            if (found := new.config.get(key)) != (served := source.config.get(key)):
                raise CoreError(f"Its config has {key} {found!r}, and the model has {served!r}.")
    return shards


def _write_shards(weights: Iterable[Any], folder: Path) -> tuple[list[Path], set[str]]:
    """Write the tensors a shard at a time, so that a generator need never hold them all."""
    from safetensors.torch import save_file

    paths, names = list[Path](), set[str]()
    for shard in _shards(weights.items() if isinstance(weights, Mapping) else weights, names):
        paths.append(folder / f"{len(paths)}.safetensors")
        try:
            save_file(shard, paths[-1])
        except (OSError, SafetensorError, KeyError) as error:
            raise CoreError(
                f"Cannot write it to {folder}: {summarize(error)}. TMPDIR chooses the place."
            ) from None
        shard.clear()
    if not paths:
        raise CoreError("It has no tensors.")
    return paths, names


def _shards(items: Iterable[Any], names: set[str]) -> Iterator[dict[str, "Tensor"]]:
    """Copy the tensors to the host, in groups. Their names are added to `names`."""
    import torch

    shard, nbytes = dict[str, torch.Tensor](), 0
    for item in items:
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise CoreError("It should be pairs of a name and a tensor, as in a state_dict().")
        name, tensor = item
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            raise CoreError(
                f"{name} is a {type(tensor).__name__} without plain values. Send whole tensors, "
                "such as a DTensor's full_tensor()."
            )
        if name in names:
            raise CoreError(f"It has {name} twice.")
        names.add(name)
        # Always a copy: a generator may reuse its buffer, and safetensors refuses shared memory.
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if (nbytes := nbytes + tensor.nbytes) >= _SHARD_BYTES:
            yield shard
            shard, nbytes = {}, 0
    if shard:
        yield shard
