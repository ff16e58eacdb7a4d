"""Prepares a step's token ids, positions and cache slots in one launch."""

import triton.language as tl
from torch import Tensor

from core.attention import AdvanceSpec, Batch
from core_triton.kernels.launch import kernel, launch


@kernel
def prepare_inputs(
    token_ids: tl.pi32_t,
    positions: tl.pi32_t,
    slots: tl.pi32_t,
    context_lens: tl.pi32_t,
    query_starts: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    table_stride: tl.int32,
    tokens: tl.pi32_t,
    tokens_stride: tl.int32,
    computed: tl.pi32_t,
    null_row: tl.int32,
    last_position: tl.int32,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes one request."""
    request = tl.program_id(0)
    row = tl.load(rows + request).to(tl.int64)
    first, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    shift = tl.load(computed + row) - first
    for start in range(first, end, BLOCK):
        token = start + tl.arange(0, BLOCK)
        live, position = token < end, token + shift
        page = tl.load(page_table + row * table_stride + position // PAGE, live, 0)
        tl.store(token_ids + token, tl.load(tokens + row * tokens_stride + position, live, 0), live)
        tl.store(positions + token, tl.minimum(position, last_position), live)
        tl.store(slots + token, page * PAGE + position % PAGE, live)
    tl.store(context_lens + request, end + shift)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(computed + row, end + shift, row != null_row)


def advance(
    batch: Batch, tokens: Tensor, computed: Tensor, last_position: int, spec: AdvanceSpec
) -> None:
    launch(
        prepare_inputs,
        (len(batch.rows),),
        *(batch.token_ids, batch.positions, batch.slots, batch.context_lens),
        *(batch.query_starts, batch.rows, batch.page_table, batch.page_table.stride(0)),
        *(tokens, tokens.stride(0), computed, len(computed) - 1, last_position),
        PAGE=spec.page_size,
        BLOCK=256,
    )
