"""Runs a step's prefills over copies of their cached keys, a bounded piece at a time.

MLA expands each copy into its heads' keys and values, and a vendor's flash attention needs keys
that lie together. A piece holds several whole requests, or a part of one that is too long. The
parts of a request are merged by their log-sum-exp.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from core.attention import Batch
from core_triton import device
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.numerics import format_of, narrow, view_fp8, widen

_MOST_KEYS = 1 << 14
_MOST_BYTES = 256 << 20


class Piece(NamedTuple):
    """Some consecutive prefills, and a range of the keys of each."""

    tokens: slice
    """Their tokens, among those of all the step's prefills."""
    rows: Tensor  # [requests]
    query_starts: Tensor  # [requests + 1], from 0
    key_starts: Tensor  # [requests + 1], from 0
    first_key: int
    """The position of a request's first key here."""
    keys: int
    most_queries: int
    most_keys: int
    causal: bool
    """True if it ends with the step's own tokens. Otherwise every query sees every key."""


def piece_limit(key_bytes: int) -> int:
    """The most keys in a piece, unless one request has more tokens than that in the step."""
    return min(_MOST_KEYS, _MOST_BYTES // key_bytes, 64 * device.current.gpu.units)


def plan_pieces(batch: Batch, limit: int) -> list[Piece]:
    """Cut a batch of prefills into pieces. Nothing is copied to or from the device."""
    assert batch.prefills
    runs: list[list[int]] = []
    room = 0
    for index, prefill in enumerate(batch.prefills):
        if prefill.context_len > room:
            runs.append([])
            room = limit
        runs[-1].append(index)
        room -= prefill.context_len

    pieces, start = [], 0
    ends = torch.nn.functional.pad(batch.context_lens.cumsum(0, dtype=torch.int32), (1, 0))
    for run in runs:
        first, last = run[0], run[-1] + 1
        counts, lengths = zip(*batch.prefills[first:last], strict=True)
        whole = Piece(
            tokens=slice(start, start + sum(counts)),
            rows=batch.rows[first:last],
            query_starts=batch.query_starts[first : last + 1] - start,
            key_starts=ends[first : last + 1] - ends[first],
            first_key=0,
            keys=sum(lengths),
            most_queries=max(counts),
            most_keys=max(lengths),
            causal=True,
        )
        pieces += [whole] if whole.keys <= limit else _cut(whole, limit)
        start = whole.tokens.stop
    return pieces


def _cut(request: Piece, limit: int) -> list[Piece]:
    """The last part has all of the step's own keys, so that only it needs a mask."""
    last = request.keys - max(limit, request.most_queries)
    starts = [*range(0, last, limit), last]
    return [
        request._replace(
            key_starts=request.key_starts.clamp(max=stop - start),
            first_key=start,
            keys=stop - start,
            most_keys=stop - start,
            causal=start == last,
        )
        for start, stop in zip(starts, [*starts[1:], request.keys], strict=True)
    ]


def attend_in_pieces(
    out: Tensor, pieces: list[Piece], attend: Callable[[Piece, Tensor], Tensor]
) -> None:
    """`attend` fills its part of `out` [tokens, heads, width] from one piece's keys, and returns
    the natural log of each softmax's denominator, as [heads, tokens]."""
    earlier: tuple[Tensor, Tensor] | None = None
    for piece in pieces:
        own = out[piece.tokens]
        log_sums = attend(piece, own)
        if earlier:
            merged, earlier_sums = earlier
            merged.lerp_(own.float(), (log_sums - earlier_sums).sigmoid().T[..., None])
            if piece.causal:
                own.copy_(merged)
            earlier = None if piece.causal else (merged, log_sums.logaddexp(earlier_sums))
        elif not piece.causal:
            earlier = own.to(torch.float32, copy=True), log_sums


@kernel
def gather_keys(
    out: tl.tensor,
    cache: tl.tensor,
    key_starts: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    table_width: tl.int32,
    first_key: tl.int32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request, head = tl.program_id(1), tl.program_id(2)
    start = tl.load(key_starts + request)
    count = tl.load(key_starts + request + 1) - start
    if tl.program_id(0) * ROWS >= count:
        return
    key = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask, at = (key < count) & (column < WIDTH), first_key + key
    pages = page_table + tl.load(rows + request).to(tl.int64) * table_width
    page = tl.load(pages + at // PAGE, key < count, 0).to(tl.int64)
    stored = tl.load(cache + ((page * HEADS + head) * PAGE + at % PAGE) * WIDTH + column, mask, 0.0)
    values = narrow(widen(stored, FORMAT, tl.float32) * scale, out.dtype.element_ty)
    tl.store(out + ((start + key).to(tl.int64) * HEADS + head) * WIDTH + column, values, mask)


def gather(
    piece: Piece, page_table: Tensor, cache: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """Copy a piece from a cache [pages, heads, page_size, width], to [keys, heads, width]."""
    (_, heads, page, width), element = cache.shape, str(cache.dtype).removeprefix("torch.")
    out, columns = cache.new_empty(piece.keys, heads, width, dtype=dtype), ceil_pow2(width)
    rows = max(1, 4096 // columns)
    launch(
        gather_keys,
        (cdiv(piece.most_keys, rows), len(piece.rows), heads),
        *(out, view_fp8(cache, element), piece.key_starts, piece.rows, page_table),
        *(page_table.stride(0), piece.first_key, float(scale)),
        HEADS=heads,
        PAGE=page,
        WIDTH=width,
        FORMAT=format_of(element),
        ROWS=rows,
        COLUMNS=columns,
    )
    return out
