"""Adds each request's rope offset to the positions of its tokens."""

import triton.language as tl
from torch import Tensor

from core.attention import Batch
from core_triton.kernels.launch import kernel, launch


@kernel
def add_rope_offsets(
    out: tl.pi32_t,
    positions: tl.pi32_t,
    query_starts: tl.pi32_t,
    rows: tl.pi32_t,
    offsets: tl.pi32_t,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes one request."""
    request = tl.program_id(0)
    offset = tl.load(offsets + tl.load(rows + request))
    first, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    for start in range(first, end, BLOCK):
        token = start + tl.arange(0, BLOCK)
        tl.store(out + token, tl.load(positions + token, token < end, 0) + offset, token < end)


def offset_positions(batch: Batch, offsets: Tensor) -> None:
    tensors = (batch.rope_positions, batch.positions, batch.query_starts, batch.rows, offsets)
    launch(add_rope_offsets, (len(batch.rows),), *tensors, BLOCK=256)
