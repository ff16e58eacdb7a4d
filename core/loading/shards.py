"""Checkpoints in safetensors files.

safetensors validates each file. The data is then read through a mapping of our own, which can stay
open while the pages that have been copied are dropped from this process's resident memory.
"""

import json
import math
import mmap
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from core.errors import StartupError, summarize
from core.ipc import heartbeat
from core.loading.names import OtherNames, TensorNames, find_decoder_prefix
from core.weights import Checkpoint

SLICE_BYTES = 32 << 20
_OPEN_SHARDS = 16
_PREFETCH_BYTES = 1 << 20  # Linux truncates a longer posix_fadvise request
_LAYER_LIST = re.compile(r".*?\.(?=\d+\.)")  # `model.layers.` in `model.layers.3.mlp`

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "I16": torch.int16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's entry in the header of its shard."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int
    """The tensor's bytes are at these offsets in the file."""


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    if not path.exists():
        raise StartupError(f"The shard {path} is missing. Download or copy it again.")
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"The shard {path} is truncated, damaged or unreadable ({summarize(error)}). "
            "Delete it, and download or copy it again."
        ) from None


def _read_header(path: Path) -> Iterator[TensorInfo]:
    with reporting_damage(path), safe_open(path, framework="pt"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for key, entry in sorted(header.items()):
        start, stop = (8 + length + offset for offset in entry["data_offsets"])
        yield TensorInfo(path, key, entry["dtype"], tuple(entry["shape"]), start, stop)


class _OpenShard:
    """A shard's file descriptor and memory mapping, which close with the last reference to it."""

    def __init__(self, path: Path) -> None:
        # Validated again, since reading past the end of a file that has shrunk is a SIGBUS.
        with reporting_damage(path), safe_open(path, framework="pt"):
            self.descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.descriptor)
            self.mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY)


class ShardedCheckpoint(Checkpoint):
    """A checkpoint in one or more safetensors files."""

    def __init__(
        self,
        paths: Sequence[Path],
        optional_prefix: str,
        wrapped: bool = False,
        other_names: OtherNames = (),
    ) -> None:
        """Reads every header, and no data. `wrapped` says that the model is a wrapper's decoder."""
        self._tensors: dict[str, TensorInfo] = {}
        self._expected: set[str] = set()
        self._open = lru_cache(_OPEN_SHARDS)(_OpenShard)
        for path in paths:
            for info in self._list(path):
                if (other := self._tensors.setdefault(info.key, info)) is not info:
                    raise StartupError(
                        f"Both {other.path} and {path} hold {info.key}. Remove the stale file."
                    )
        self.decoder_prefix = find_decoder_prefix(self._tensors)
        self._names = TensorNames(optional_prefix, self.decoder_prefix, wrapped, other_names)
        self._wrapped = wrapped

    def names(self) -> list[str]:
        return list(self._tensors)

    def stored_name(self, name: str) -> str | None:
        return next((each for each in self._names.candidates(name) if each in self._tensors), None)

    def aliases(self, name: str) -> list[str]:
        return self._names.aliases(name)

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        info = self._find(name)
        if info.dtype not in DTYPES:
            raise StartupError(f"{info.key} is stored as {info.dtype}, which Core cannot read.")
        return DTYPES[info.dtype], info.shape

    def expect(self, name: str, *shapes: tuple[int, ...]) -> torch.dtype:
        info = self._find(name)
        if info.shape not in shapes and _flatten_stack(info.shape) not in shapes:
            raise StartupError(
                f"{info.key} in {info.path} has the shape {list(info.shape)}, but the config "
                f"implies {' or '.join(str(list(shape)) for shape in shapes)}. Check that "
                "config.json and any --hf-overrides belong to these weights."
            )
        self._expected.add(info.key)
        return self.describe(name)[0]

    def read_into(self, out: torch.Tensor, name: str, row: int = 0, column: int = 0) -> None:
        if not out.numel():
            return
        info, (dtype, shape) = self._find(name), self.describe(name)
        stored = self._values(info)
        if not shape:
            out.copy_(stored.reshape(()))
            return
        stored = stored.reshape(_flatten_stack(shape) if out.dim() < len(shape) else shape)
        self.bytes_read += out.numel() * dtype.itemsize
        columns = [slice(column, column + out.shape[1])] if out.dim() > 1 else []
        row_bytes = stored[0].nbytes
        for piece in out.split(max(1, SLICE_BYTES // row_bytes)):
            piece.copy_(stored[row : row + len(piece), *columns])
            self._release(info)
            row += len(piece)
            heartbeat.tick()

    def will_read(self, name: str, start: float, stop: float) -> None:
        if (key := self.stored_name(name)) and start < stop and hasattr(os, "posix_fadvise"):
            info = self._tensors[key]
            first, end = (info.start + int(at * (info.stop - info.start)) for at in (start, stop))
            shard = self._open(info.path)
            for offset in range(first, end, _PREFETCH_BYTES):
                os.posix_fadvise(shard.descriptor, offset, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)

    def unexpected(self) -> list[str]:
        return sorted(self._tensors.keys() - self._expected)

    def unused_by_decoder(self) -> dict[str, list[str]]:
        """The unexpected tensors, each with the names that the model may have for it.

        Of a wrapper, only those in the decoder's layers count: the rest are its towers.
        """
        names = self.unexpected()
        if self._wrapped:
            lists = {match[0] for name in self._expected if (match := _LAYER_LIST.match(name))}
            names = [name for name in names if name.startswith(tuple(lists))]
        return {name: self._names.model_names(name) for name in names}

    def close(self) -> None:
        self._open.cache_clear()

    def _list(self, path: Path) -> Iterator[TensorInfo]:
        return _read_header(path)

    def _values(self, info: TensorInfo) -> torch.Tensor:
        """The tensor, mapped and not copied."""
        mapping, dtype = self._open(info.path).mapping, DTYPES[info.dtype]
        return torch.frombuffer(
            mapping, dtype=dtype, count=math.prod(info.shape), offset=info.start
        )

    def _release(self, info: TensorInfo) -> None:
        self._open(info.path).mapping.madvise(mmap.MADV_DONTNEED)  # mapped pages count as resident

    def _find(self, name: str) -> TensorInfo:
        if key := self.stored_name(name):
            return self._tensors[key]
        raise StartupError(
            f"The checkpoint has no tensor {name}, which the config implies. A shard may be "
            "missing, or config.json may belong to other weights."
        )


def _flatten_stack(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a stack of matrices when they are laid one below the other."""
    return (shape[0] * shape[1], *shape[2:]) if len(shape) > 2 else shape
