"""Checkpoints in safetensors files."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from core.errors import StartupError, summarize
from core.ipc import heartbeat
from core.weights import Checkpoint

SLICE_BYTES = 32 << 20
_HINT = 1 << 20  # the kernel cuts a longer one short

_DTYPES = {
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
class _Stored:
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise StartupError(f"The shard {path} is missing. Download or copy it again.")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"The shard {path} is truncated, damaged or unreadable ({summarize(error)}). "
            "Delete it, and download or copy it again."
        ) from None


def _offsets(path: Path) -> dict[str, list[int]]:
    """Where each tensor begins and ends in the file, which safetensors does not tell."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {key: [8 + length + at for at in item["data_offsets"]] for key, item in header.items()}


class ShardedCheckpoint(Checkpoint):
    def __init__(self, paths: Sequence[Path], optional_prefix: str) -> None:
        """Reads every header, and no data."""
        self._prefix = optional_prefix
        self._tensors: dict[str, _Stored] = {}
        self._expected: set[str] = set()
        self._offsets = cache(_offsets)
        for path in paths:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    if other := self._tensors.get(key):
                        raise StartupError(
                            f"Both {other.path} and {path} hold {key}. Remove the stale file."
                        )
                    view = file.get_slice(key)
                    self._tensors[key] = _Stored(path, key, view.get_dtype(), (*view.get_shape(),))

    def names(self) -> list[str]:
        return list(self._tensors)

    def stored_name(self, name: str) -> str | None:
        return next(
            (n for n in (name, name.removeprefix(self._prefix)) if n in self._tensors), None
        )

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        stored = self._find(name)
        if stored.dtype not in _DTYPES:
            raise StartupError(f"{stored.key} is stored as {stored.dtype}, which Core cannot read.")
        return _DTYPES[stored.dtype], stored.shape

    def expect(self, name: str, *shapes: tuple[int, ...]) -> torch.dtype:
        stored = self._find(name)
        shape = stored.shape
        joined = (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape  # a stack's rows
        if shape not in shapes and joined not in shapes:
            raise StartupError(
                f"{stored.key} in {stored.path} has the shape {list(stored.shape)}, but the config "
                f"implies {' or '.join(str(list(shape)) for shape in shapes)}. Check that "
                "config.json and any --hf-overrides belong to these weights."
            )
        self._expected.add(stored.key)
        return self.describe(name)[0]

    def read_into(self, out: torch.Tensor, name: str, row: int = 0, column: int = 0) -> None:
        stored = self._find(name)
        if not stored.shape:
            with _open(stored.path) as file:
                out.copy_(file.get_tensor(stored.key))
            return
        if not out.numel():
            return
        self.bytes_read += out.numel() * _DTYPES[stored.dtype].itemsize
        columns = [slice(column, column + out.shape[1])] if out.dim() > 1 else []
        matrix: list[int] = []
        if (len(stored.shape), out.dim()) == (3, 2):  # rows of one matrix in a stack
            *matrix, row = divmod(row, stored.shape[1])
        row_bytes = math.prod(stored.shape[1 + len(matrix) :]) * _DTYPES[stored.dtype].itemsize
        for piece in out.split(max(1, SLICE_BYTES // max(1, row_bytes))):
            # Opened anew each time: closing drops the mapped pages, which count as resident.
            with _open(stored.path) as file:
                piece.copy_(file.get_slice(stored.key)[*matrix, row : row + len(piece), *columns])
            row += len(piece)
            heartbeat.tick()

    def will_read(self, name: str, start: float, stop: float) -> None:
        if (key := self.stored_name(name)) and start < stop and hasattr(os, "posix_fadvise"):
            path = self._tensors[key].path
            first, end = self._offsets(path)[key]
            span = (first + int(share * (end - first)) for share in (start, stop))
            with path.open("rb") as file:
                for at in range(next(span), next(span), _HINT):
                    os.posix_fadvise(file.fileno(), at, _HINT, os.POSIX_FADV_WILLNEED)

    def unexpected(self) -> list[str]:
        return sorted(self._tensors.keys() - self._expected)

    def _find(self, name: str) -> _Stored:
        if key := self.stored_name(name):
            return self._tensors[key]
        raise StartupError(
            f"The checkpoint has no tensor {name}, which the config implies. A shard may be "
            "missing, or config.json may belong to other weights."
        )
