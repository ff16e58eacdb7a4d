"""Prepares a step's token ids, positions and cache slots, in one launch for each cache group."""

import triton
import triton.language as tl
from torch import Tensor

from core.attention import AdvanceSpec, Batch, PagedSlotsSpec, StateSlotsSpec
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


@triton.jit
def _request(
    query_starts: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first token of this program's request, its end, its length, and its row of `table`."""
    request = tl.program_id(0)
    first, end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    row = table + tl.load(rows + request).to(tl.int64) * stride
    return first, end, tl.load(lengths + request), row


@kernel
def fill_paged_slots(
    slots: tl.pi32_t,
    context_lens: tl.pi32_t,
    query_starts: tl.pi32_t,
    rows: tl.pi32_t,
    lengths: tl.pi32_t,
    page_table: tl.pi32_t,
    table_stride: tl.int32,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, end, total, pages = _request(query_starts, rows, lengths, page_table, table_stride)
    for start in range(first, end, BLOCK):
        token = start + tl.arange(0, BLOCK)
        length = total - (end - 1 - token)
        entry = (length - 1) // RATIO
        slot = tl.load(pages + entry // PAGE, token < end, 0) * PAGE + entry % PAGE
        tl.store(slots + token, tl.where(length % RATIO == 0, slot, 0), token < end)
    tl.store(context_lens + tl.program_id(0), total // RATIO)


def paged_slots(batch: Batch, lengths: Tensor, spec: PagedSlotsSpec) -> None:
    launch(
        fill_paged_slots,
        (len(lengths),),
        *(batch.slots, batch.context_lens, batch.query_starts, batch.rows, lengths),
        *(batch.page_table, batch.page_table.stride(0)),
        PAGE=spec.page_size,
        RATIO=spec.ratio,
        BLOCK=256,
    )


@triton.jit
def _state_slot(
    columns: tl.tensor,
    length: tl.tensor,
    live: tl.tensor,
    needed: tl.tensor,
    PAGE: tl.constexpr,
    WORKING: tl.constexpr,
) -> tl.tensor:
    checkpoint = tl.load(columns + WORKING - 1 + length // PAGE, live & (length % PAGE == 0), 0)
    own = tl.load(columns + length % WORKING, live & needed, 0)
    return tl.where(checkpoint > 0, checkpoint, own)


@kernel
def fill_state_slots(
    slots: tl.pi32_t,
    initial_slots: tl.pi32_t,
    query_starts: tl.pi32_t,
    rows: tl.pi32_t,
    lengths: tl.pi32_t,
    page_table: tl.pi32_t,
    table_stride: tl.int32,
    verifying: tl.int32,
    PAGE: tl.constexpr,
    WORKING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, end, total, columns = _request(query_starts, rows, lengths, page_table, table_stride)
    before = total - (end - first)
    initial = _state_slot(columns, before, before > 0, before > 0, PAGE, WORKING)
    tl.store(initial_slots + tl.program_id(0), initial)
    first_stored = tl.where(verifying != 0, first, end - 1)
    for start in range(first, end, BLOCK):
        token = start + tl.arange(0, BLOCK)
        length, needed = before + token - first + 1, token >= first_stored
        slot = _state_slot(columns, length, token < end, needed, PAGE, WORKING)
        tl.store(slots + token, slot, token < end)


def state_slots(batch: Batch, lengths: Tensor, verifying: bool, spec: StateSlotsSpec) -> None:
    launch(
        fill_state_slots,
        (len(lengths),),
        *(batch.slots, batch.initial_slots, batch.query_starts, batch.rows, lengths),
        *(batch.page_table, batch.page_table.stride(0), int(verifying)),
        PAGE=spec.page_size,
        WORKING=spec.working,
        BLOCK=256,
    )
