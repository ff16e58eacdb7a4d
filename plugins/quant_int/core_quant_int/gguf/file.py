"""The metadata and the table of tensors of a GGUF file, or of all the parts of a split one."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from core.errors import StartupError, printable, summarize

MAX_ARRAY_LENGTH = 1 << 24
"""The most items in an array of metadata. The longest real ones, of merges, have half a million."""

_LENGTH = struct.Struct("<Q")
_ARRAY_HEADER = struct.Struct("<IQ")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's entry in the table. Each of its rows is a whole number of its type's blocks."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """Outermost first, as in torch. The file lists them the other way."""
    path: Path
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    def read(self, start: int, stop: int) -> np.ndarray:
        """Those rows, as bytes. They are copied, since mapped pages would count as resident."""
        rows = np.empty((stop - start, self.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.row_bytes)
                if file.readinto(rows.reshape(-1).data) < rows.size:
                    raise EOFError(f"it ends within {self.name}")
        except (OSError, EOFError) as error:
            raise damaged(self.path, error) from None
        return rows


class _Reader(GGUFReader):
    """The library's reader, except that an array is kept as one run of bytes.

    The library makes several numpy arrays for each item, which takes many seconds for a vocabulary.
    """

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        number, count = _ARRAY_HEADER.unpack_from(data, orig_offs)
        item, start = GGUFValueType(number), orig_offs + _ARRAY_HEADER.size
        if count > MAX_ARRAY_LENGTH:
            raise ValueError(f"an array claims {count} items")
        if item == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if item == GGUFValueType.STRING:
            stop, unpack = start, _LENGTH.unpack_from
            for _ in range(count):
                stop += _LENGTH.size + unpack(data, stop)[0]
            items = self.data[start:stop]
        else:
            items = self._get(start, self.gguf_scalar_to_np[item], count)
        return start + items.nbytes - orig_offs, [items], [0], [GGUFValueType.ARRAY, item]


class GgufFile:
    """A model's metadata and tensors. Opening it checks that every tensor lies within its file."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path = paths[0]
        self.tensors: dict[str, StoredTensor] = {}
        for number, path in enumerate(paths):
            reader = _open(path)
            if not number:
                self._fields = reader.fields
            place = [_value(reader.fields.get(f"split.{key}")) or 0 for key in ("no", "count")]
            if (place[0], place[1] or 1) != (number, len(paths)):
                raise StartupError(
                    f"{path} is part {place[0] + 1} of {place[1] or 1}, but its name makes it part "
                    f"{number + 1} of {len(paths)}. Name the parts as in NAME-00001-of-00003.gguf."
                )
            for each in reader.tensors:
                shape = tuple(reversed(each.shape.tolist()))
                stored = StoredTensor(each.name, each.tensor_type, shape, path, each.data_offset)
                self.tensors[each.name] = stored
        if (promised := self.get("split.tensors.count", 0)) and promised != len(self.tensors):
            raise StartupError(
                f"The parts of {self.path} have {len(self.tensors)} tensors, and should have "
                f"{promised}. They may come from different models: download them all again."
            )
        self.architecture = str(self.get("general.architecture"))

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A value of the metadata. With no `default`, the file must have it."""
        if key in self._fields:
            try:
                return _value(self._fields[key])
            except UnicodeError as error:
                raise damaged(self.path, error) from None
        if default is _REQUIRED:
            raise StartupError(f"{self.path} has no {printable(key)}. Convert the model again.")
        return default

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        """A value whose key begins with the architecture's name."""
        return self.get(f"{self.architecture}.{key}", default)

    def has(self, suffix: str) -> bool:
        """Whether any tensor's name ends so."""
        return any(name.endswith(suffix) for name in self.tensors)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise StartupError(f"{self.path} has no tensor {name}, so it is not a whole model.")
        return self.tensors[name]


def damaged(path: Path, error: BaseException) -> StartupError:
    return StartupError(
        f"{path} is truncated, damaged or unreadable ({printable(summarize(error))[:200]}). "
        "Delete it, and download or copy it again."
    )


def _open(path: Path) -> _Reader:
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise damaged(path, error) from None
    if not start.startswith(b"GGUF"):
        raise StartupError(
            f"{path} is not a GGUF file: it begins with {start!r}. If it is a Git LFS pointer or "
            "a web page, download the file itself."
        )
    if start[4:] not in (b"\2\0\0\0", b"\3\0\0\0"):
        raise StartupError(
            f"{path} is not little-endian GGUF of version 2 or 3. Convert the model again."
        )
    try:
        with np.errstate(all="raise"):
            return _Reader(path)
    except Exception as error:  # the library raises whatever numpy makes of a bad offset
        if "GGMLQuantizationType" in str(error):
            raise StartupError(
                f"{path} has a tensor of a type that the gguf library does not know ({error}). "
                "Choose another quantisation, such as Q4_K_M, or upgrade the library."
            ) from None
        raise damaged(path, error) from None


def _value(field: ReaderField | None) -> Any:
    if field is None:
        return None
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 1e-05, and not 9.999999747e-06
    if field.types[0] != GGUFValueType.ARRAY:
        return field.contents()
    if field.types[1:] != [GGUFValueType.STRING]:
        return field.parts[-1].tolist()
    data, at, strings = field.parts[-1].tobytes(), 0, []
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings.append(data[start:at].decode(errors="replace"))
    return strings
