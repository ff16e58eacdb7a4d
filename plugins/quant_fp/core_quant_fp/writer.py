"""Writes a checkpoint folder that either appears whole or does not appear."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from core.errors import StartupError, summarize

SHARD_BYTES = 1 << 30


def check_destination(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise StartupError(f"{folder} already exists. Remove it, or choose another with -o.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden sibling folder and rename it at the end. A killed run's is reused."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        lock = os.open(partial, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                for stale in partial.iterdir():
                    (shutil.rmtree if stale.is_dir() else Path.unlink)(stale)
                yield partial
                for path in filter(Path.is_file, partial.rglob("*")):
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                partial.rename(folder)
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise
        finally:
            os.close(lock)
    except BlockingIOError:
        raise StartupError(f"Another run is writing {folder}. Wait, or choose another.") from None
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot write {folder}: {summarize(error)}") from None


class ShardWriter:
    """A writer of safetensors shards and their index, which holds one shard at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []
        self.nbytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._flush()
        self._pending |= tensors
        self._pending_bytes += size
        self.nbytes += size

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            numbered = f"model-{index + 1:05}-of-{count:05}.safetensors"
            file = self._folder / (numbered if count > 1 else "model.safetensors")
            (self._folder / str(index)).rename(file)
            file.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private
            weight_map |= dict.fromkeys(names, file.name)
        if count > 1:
            index_file = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(
                json.dumps(index_file, indent=2)
            )

    def _flush(self) -> None:
        save_file(self._pending, self._folder / str(len(self._shards)), metadata={"format": "pt"})
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0
