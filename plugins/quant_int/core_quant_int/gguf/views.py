"""A tensor as transformers has it, described by where its values lie in a GGUF file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from gguf import dequantize

from core_quant_int.gguf.file import StoredTensor


@dataclass(frozen=True, eq=False)
class View:
    """Some of a stored tensor's rows, in any order. Rows move without being dequantised."""

    tensor: StoredTensor
    rows: range | np.ndarray
    row_shape: tuple[int, ...]
    """What a row is. It is empty for a vector, whose rows are single values."""
    columns: np.ndarray | None = None
    """If the columns have moved too: the stored place of each of some equally long runs of them."""
    restore: Callable[[np.ndarray], np.ndarray] | None = None
    """Undoes a change that the converter made to each value."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    @property
    def run_length(self) -> int:
        """How many columns in a row have stayed together."""
        return self.tensor.shape[-1] // (1 if self.columns is None else len(self.columns))

    @property
    def packable(self) -> bool:
        """Whether `stored_rows` has the values as they should be, but for the order of columns."""
        return self.row_shape == self.tensor.shape[-1:] and not self.restore

    def select(self, rows: slice | np.ndarray) -> "View":
        if isinstance(rows, slice):
            return replace(self, rows=self.rows[rows])
        return replace(self, rows=np.asarray(self.rows)[rows])

    def stored_rows(self, rows: slice) -> np.ndarray:
        """Those rows of a matrix as the file has them, in bytes. There is at least one."""
        wanted = self.rows[rows]
        if isinstance(wanted, range):
            return self.tensor.read(wanted.start, wanted.stop)
        first = int(wanted.min())
        return self.tensor.read(first, int(wanted.max()) + 1)[wanted - first]

    def values(self, rows: slice) -> np.ndarray:
        """Those rows in fp32, by the gguf library's own decoders."""
        tensor = self.tensor
        if math.prod(self.row_shape) == tensor.shape[-1]:
            values = dequantize(self.stored_rows(rows), tensor.type)
        else:
            whole = dequantize(tensor.read(0, tensor.rows), tensor.type)
            values = whole.reshape(-1)[np.asarray(self.rows[rows])]
        if self.columns is not None:
            values = values.reshape(len(values), len(self.columns), -1)[:, self.columns]
        values = values.reshape(-1, *self.row_shape)
        return self.restore(values) if self.restore else values


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentExpansion(View):
    """MLA's `kv_b_proj`, which the converter cuts in two.

    `tensor` is its value half, [heads, value, latent], and `keys` its key half, transposed to
    [heads, latent, key]. The two are quantised along different axes, so they are read as floats.
    """

    keys: StoredTensor

    @property
    def packable(self) -> bool:
        return False

    def values(self, rows: slice) -> np.ndarray:
        keys, values = (
            dequantize(each.read(0, each.rows), each.type).reshape(each.shape)
            for each in (self.keys, self.tensor)
        )
        whole = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        return whole.reshape(self.shape)[rows]
