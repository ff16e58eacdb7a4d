"""Checkpoints in PyTorch's own format, `pytorch_model.bin`.

Such a file is a pickle. It is opened with `weights_only`, which builds tensors and runs no code.
"""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import torch

from core.errors import StartupError
from core.loading.names import OtherNames
from core.loading.shards import DTYPES, ShardedCheckpoint, TensorInfo, reporting_damage

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_OPEN_SHARDS = 2


def _load(path: Path) -> dict[str, torch.Tensor]:
    with reporting_damage(path):
        try:
            # Files from before torch 1.6 are no archives, and are read whole.
            mapped = zipfile.is_zipfile(path)
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise StartupError(
                f"{path} is damaged, or holds objects other than tensors, which Core does not "
                "load because they could run code. Use a copy in safetensors."
            ) from None
        except Exception as error:  # torch raises many kinds for a file that is cut short
            raise OSError(error) from None
    if not isinstance(tensors, dict):
        raise StartupError(f"{path} holds a {type(tensors).__name__}, and not tensors by name.")
    return {name: each for name, each in tensors.items() if isinstance(each, torch.Tensor)}


class PickledCheckpoint(ShardedCheckpoint):
    """A checkpoint in one or more files that `torch.save` wrote."""

    def __init__(
        self,
        paths: Sequence[Path],
        optional_prefix: str,
        wrapped: bool = False,
        other_names: OtherNames = (),
    ) -> None:
        self._load = lru_cache(_OPEN_SHARDS)(_load)
        super().__init__(paths, optional_prefix, wrapped, other_names)

    def will_read(self, name: str, start: float, stop: float) -> None:
        """Nothing is prefetched, since torch does not say where in the file a tensor lies."""

    def close(self) -> None:
        self._load.cache_clear()

    def _list(self, path: Path) -> Iterator[TensorInfo]:
        for name, tensor in self._load(path).items():
            dtype = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            yield TensorInfo(path, name, dtype, tuple(tensor.shape), 0, 0)

    def _values(self, info: TensorInfo) -> torch.Tensor:
        return self._load(info.path)[info.key].detach()

    def _release(self, info: TensorInfo) -> None:
        """The mapping is torch's, and goes when another shard takes its place."""
