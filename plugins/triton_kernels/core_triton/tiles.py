"""Tile sizes, by target, kind of kernel and batch size.

The tables were chosen from the compiler's reports, not from timings: each tile fits shared memory,
and no decode kernel spills registers. Tuned tiles take precedence.
"""

import bisect
import logging
import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

log = logging.getLogger("core.triton")

_MATMUL_TOKENS = (16, 32, 64, 256)

Side = Annotated[int, Meta(ge=16, le=1024)]


class Tile(Struct, frozen=True):
    """The block of work that one program takes, with Triton's launch options."""

    rows: Side
    """Tokens of a matmul, queries of attention, or the length of a scan's chunk."""
    columns: Side
    """Outputs of a matmul, keys of attention, or columns of a scan's state."""
    depth: Side
    """Inputs that a matmul takes in each step. Other kernels ignore it."""
    warps: Annotated[int, Meta(ge=1, le=16)]
    stages: Annotated[int, Meta(ge=1, le=8)]

    def __post_init__(self) -> None:
        if any(n & (n - 1) for n in (self.rows, self.columns, self.depth, self.warps)):
            raise ValueError("sides and warps are powers of two")


def matmul_class(tokens: int) -> int:
    """Which of a matmul's tiles serves that many tokens."""
    return bisect.bisect_left(_MATMUL_TOKENS, tokens)


def expert_class(rows: int) -> int:
    """The same, for an expert's average rows. Many experts fill the device with the widest tile."""
    return matmul_class(rows) if rows <= 64 else len(_MATMUL_TOKENS)


def _table(**kinds: tuple[tuple[int, ...], ...]) -> dict[str, tuple[Tile, ...]]:
    return {kind: tuple(Tile(*tile) for tile in tiles) for kind, tiles in kinds.items()}


# A matmul has five tiles: one for each of `_MATMUL_TOKENS`, and one for more tokens than that.
# Attention and scans have two, for decode and for prefill. Heads of 256 and 512 have their own.
# `expanded` is MLA's prefill, and `encoder` is attention with no cache.
_CDNA = _table(
    plain=(
        (16, 64, 128, 4, 2),
        (32, 64, 128, 4, 2),
        (64, 64, 128, 4, 2),
        (128, 64, 64, 4, 2),
        (128, 128, 64, 8, 2),
    ),
    decoded=(
        (16, 64, 128, 4, 2),
        (32, 64, 128, 4, 2),
        (64, 64, 128, 4, 2),
        (64, 64, 128, 4, 2),
        (64, 128, 128, 8, 2),
    ),
    fp8=(
        (16, 64, 256, 4, 2),
        (32, 64, 256, 4, 2),
        (64, 64, 128, 4, 2),
        (128, 64, 128, 4, 2),
        (128, 128, 128, 8, 2),
    ),
    attention=((16, 64, 16, 4, 1), (128, 64, 16, 4, 1)),
    attention256=((16, 64, 16, 4, 1), (64, 32, 16, 4, 1)),
    attention512=((16, 32, 16, 4, 1), (64, 16, 16, 4, 1)),
    latent=((16, 32, 16, 4, 1), (64, 16, 16, 4, 1)),
    expanded=((128, 64, 16, 4, 1),),
    encoder=((64, 64, 16, 4, 1),),
    scan=((16, 64, 16, 4, 1), (64, 32, 16, 4, 1)),
    index=((16, 128, 16, 4, 1), (16, 128, 16, 4, 1)),
)
# With no fp8 conversions, decoding an fp8 cache takes many more registers.
_CDNA2 = _CDNA | _table(latent=((16, 16, 16, 4, 1), (32, 16, 16, 4, 1)))
_CDNA4 = _CDNA | _table(
    scaled=(
        (16, 64, 256, 4, 2),
        (32, 64, 256, 4, 2),
        (64, 128, 256, 4, 2),
        (128, 64, 256, 4, 2),
        (128, 128, 256, 8, 2),
    ),
    latent=((16, 64, 16, 4, 1), (64, 32, 16, 4, 1)),
)
_AMPERE = _table(
    plain=(
        (16, 64, 128, 4, 4),
        (32, 64, 128, 4, 4),
        (64, 64, 64, 4, 4),
        (128, 64, 64, 4, 3),
        (128, 128, 64, 8, 3),
    ),
    decoded=(
        (16, 64, 128, 4, 4),
        (32, 64, 128, 4, 3),
        (64, 64, 128, 8, 3),
        (64, 64, 128, 8, 3),
        (64, 128, 128, 8, 3),
    ),
    fp8=(
        (16, 64, 256, 4, 4),
        (32, 64, 256, 4, 3),
        (64, 64, 128, 4, 4),
        (128, 64, 128, 8, 3),
        (64, 128, 128, 8, 3),
    ),
    attention=((16, 64, 16, 4, 3), (128, 32, 16, 8, 3)),
    attention256=((16, 32, 16, 4, 2), (64, 32, 16, 8, 2)),
    attention512=((16, 16, 16, 8, 2), (32, 16, 16, 8, 2)),
    latent=((16, 32, 16, 8, 2), (32, 16, 16, 8, 2)),
    expanded=((128, 32, 16, 8, 2),),
    encoder=((64, 64, 16, 4, 2),),
    scan=((16, 64, 16, 4, 1), (64, 32, 16, 4, 1)),
    index=((16, 64, 16, 4, 3), (16, 64, 16, 4, 3)),
)
_HOPPER = _AMPERE | _table(
    plain=(
        (16, 64, 128, 4, 5),
        (32, 64, 128, 4, 5),
        (64, 128, 64, 4, 4),
        (128, 128, 64, 8, 4),
        (256, 128, 64, 8, 3),
    ),
    decoded=(
        (16, 64, 128, 4, 4),
        (32, 64, 128, 4, 4),
        (64, 64, 128, 4, 3),
        (128, 64, 128, 8, 3),
        (128, 128, 128, 8, 3),
    ),
    fp8=(
        (16, 64, 256, 4, 5),
        (32, 64, 256, 4, 4),
        (64, 64, 128, 4, 4),
        (128, 64, 128, 4, 4),
        (128, 128, 128, 8, 4),
    ),
    attention=((16, 64, 16, 4, 3), (128, 64, 16, 8, 3)),
    attention256=((16, 64, 16, 8, 2), (128, 32, 16, 8, 2)),
    attention512=((16, 32, 16, 8, 2), (32, 32, 16, 8, 2)),
    latent=((16, 64, 16, 8, 2), (64, 32, 16, 8, 2)),
    expanded=((128, 64, 16, 8, 3),),
)
_BLACKWELL = _HOPPER | _table(
    fp8=(
        (16, 64, 256, 4, 5),
        (32, 64, 256, 4, 4),
        (64, 128, 128, 8, 4),
        (64, 128, 128, 8, 4),
        (64, 128, 128, 8, 4),
    ),
)
_TABLES = {
    "gfx90a": _CDNA2,
    "gfx942": _CDNA,
    "gfx950": _CDNA4,
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_89": _AMPERE,
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
}


def _read(file: Path) -> dict[str, Tile]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Tile])
    except FileNotFoundError:
        pass
    except (OSError, msgspec.MsgspecError) as error:
        log.warning("Ignoring the tuned tiles in %s (%s). Tune again.", file, error)
    return {}


class Tiles:
    """The tile sizes for one target: the built-in table, and any tuned ones from a file."""

    def __init__(self, target: str, file: Path) -> None:
        self._table, self._file = _TABLES[target], file
        self._shipped = _read(Path(__file__).with_name("tuned") / file.name)
        self.tuned = self.saved()
        self.last_used: dict[str, Tile] = {}
        """The tiles that were asked for since the tuner last cleared this."""

    def saved(self) -> dict[str, Tile]:
        """The tuned tiles that come with this package, and over those the ones in the file."""
        return self._shipped | _read(self._file)

    def get(self, kind: str, size: int, shape: str, shrink: int = 1) -> Tile:
        """`shrink` divides the sides, for elements that are larger than the table assumes."""
        key = f"{kind} {size} {shape}"
        if (tile := self.tuned.get(key)) is None:
            tile = self._table[kind][size]
            if shrink > 1:
                rows, columns, depth, *_ = (
                    max(16, n // shrink) for n in msgspec.structs.astuple(tile)
                )
                tile = Tile(rows, columns, depth, tile.warps, 1)
        self.last_used[key] = tile
        return tile

    def save(self) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        temporary = self._file.with_suffix(f".{os.getpid()}")
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(self.tuned)))
        temporary.replace(self._file)
