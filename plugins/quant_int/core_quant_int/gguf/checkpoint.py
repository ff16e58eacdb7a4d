"""A GGUF file as a checkpoint with transformers' names, shapes and values."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type

from core.errors import StartupError, printable
from core.weights import Checkpoint
from core_quant_int.gguf.file import GgufFile
from core_quant_int.gguf.layout import find_tensors
from core_quant_int.gguf.views import LatentExpansion, View

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
CHUNK_WEIGHTS = 1 << 20
"""How many weights are decoded at once, so that intermediate results stay in the CPU's cache."""

_PREFETCH_BYTES = 1 << 20  # Linux truncates a longer posix_fadvise request


def chunks(rows: slice, width: int) -> Iterator[tuple[slice, slice]]:
    """Cut a range of rows into pieces. Each comes with its place within the range."""
    step = max(1, CHUNK_WEIGHTS // width)
    for start in range(rows.start, rows.stop, step):
        stop = min(start + step, rows.stop)
        yield slice(start, stop), slice(start - rows.start, stop - rows.start)


class GgufCheckpoint(Checkpoint):
    """The tensors of a GGUF file. Read as tensors, the quantised ones are decoded to fp16."""

    def __init__(self, paths: Sequence[Path]) -> None:
        file = GgufFile(paths)
        self.path, self.views = file.path, find_tensors(file)
        self._expected: set[str] = set()
        for kind, tensor in {each.type: each for each in file.tensors.values()}.items():
            try:
                dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
            except NotImplementedError:
                raise StartupError(
                    f"{printable(tensor.name)} in {tensor.path} is stored as {kind.name}, which "
                    "Core cannot read. Choose another quantisation, such as Q4_K_M."
                ) from None

    def names(self) -> list[str]:
        return list(self.views)

    def stored_name(self, name: str) -> str | None:
        return name if name in self.views else None

    def describe(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        view = self.view(name)
        return FLOATS.get(view.tensor.type, torch.float16), view.shape

    def expect(self, name: str, *shapes: tuple[int, ...]) -> torch.dtype:
        dtype, shape = self.describe(name)
        if shape not in shapes:
            tensor = self.view(name).tensor
            raise StartupError(
                f"{tensor.name} in {tensor.path} gives {name} the shape {list(shape)}, but the "
                f"metadata implies {' or '.join(str(list(each)) for each in shapes)}. Check any "
                "--hf-overrides, or convert the model again."
            )
        self._expected.add(name)
        return dtype

    def read_into(self, out: torch.Tensor, name: str, row: int = 0, column: int = 0) -> None:
        if not out.numel():
            return
        view = self.view(name)
        columns = [slice(column, column + out.shape[1])] if out.dim() > 1 else []
        plain = view.packable and view.columns is None and view.tensor.type in FLOATS
        # A vector or an expansion is decoded whole, whichever of its rows are wanted.
        width = view.row_shape[-1] if view.packable else 1
        for rows, place in chunks(slice(row, row + len(out)), width):
            if plain:
                values = torch.from_numpy(view.stored_rows(rows)).view(FLOATS[view.tensor.type])
            else:
                values = torch.from_numpy(view.values(rows))
            out[place] = values[:, *columns]
        self.bytes_read += len(out) * view.tensor.row_bytes * view.packable

    def will_read(self, name: str, start: float, stop: float) -> None:
        view = self.views.get(name)
        if not view or isinstance(view, LatentExpansion) or not hasattr(os, "posix_fadvise"):
            return
        rows, tensor = (
            view.rows[int(start * len(view.rows)) : int(stop * len(view.rows))],
            view.tensor,
        )
        if len(rows):
            first, end = (
                tensor.offset + at * tensor.row_bytes for at in (min(rows), max(rows) + 1)
            )
            with suppress(OSError), tensor.path.open("rb") as file:
                for offset in range(first, end, _PREFETCH_BYTES):
                    os.posix_fadvise(file.fileno(), offset, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)

    def unexpected(self) -> list[str]:
        return sorted(self.views.keys() - self._expected)

    def view(self, name: str) -> View:
        if name not in self.views:
            raise StartupError(
                f"{self.path} has no tensor for {name}, which its metadata implies. Check any "
                "--hf-overrides, or convert the model again."
            )
        return self.views[name]
