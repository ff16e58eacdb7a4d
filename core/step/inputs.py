"""The ops that make a step's inputs from what the device knows of each request."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from core.ops import Samples, Spec, op
from core.step.batch import Batch


class AdvanceSpec(Spec, frozen=True):
    """The spec of `advance`."""

    page_size: int


def _try_advance(advance: Any, spec: AdvanceSpec, samples: Samples) -> Iterator[Any]:
    tokens, table = samples.integers(5000, 5, 700), samples.integers(9000, 5, 700)
    computed = samples.tensor([0, 31, 7, 395, 0])
    decodes = [([2, *[4] * (size - 1)], [1] * size) for size in samples.token_counts(1)]
    for rows, counts in (([3, 0, 4, 1, 4], [300, 17, 2, 1, 2]), *decodes):
        ids, positions, slots = samples.integers(9, 3, sum(counts))
        starts, lengths = samples.tensor([0, *accumulate(counts)]), samples.integers(9, len(rows))
        batch = Batch(ids, positions, slots, starts, lengths, samples.tensor(rows), table)
        advance(batch, tokens, computed, 690, spec)
        yield ids, positions, slots, lengths, computed.clone()


@op(AdvanceSpec, _try_advance)
def advance(
    batch: Batch, tokens: Tensor, computed: Tensor, last_position: int, spec: AdvanceSpec
) -> None:
    """Fill in a batch that has only its `rows`, `query_starts` and `page_table`.

    Each request reads its tokens from `tokens[row]`, starting at `computed[row]`, which is then
    advanced. The last row is padding: it may appear many times in `rows`, and its count stays 0.
    A draft may lie beyond `last_position`, and is then given that position.
    """
    counts, total = batch.query_starts.diff(), len(batch.slots)
    batch.context_lens.copy_(computed[batch.rows] + counts)
    computed[batch.rows] = batch.context_lens
    computed[-1].zero_()

    rows = batch.rows.repeat_interleave(counts, output_size=total)
    shifts = batch.context_lens - batch.query_starts[1:]
    positions = shifts.repeat_interleave(counts, output_size=total)
    positions += torch.arange(total, dtype=torch.int32, device=tokens.device)
    pages = batch.page_table[rows, positions // spec.page_size]
    batch.token_ids.copy_(tokens[rows, positions])
    batch.positions.copy_(positions.clamp(max=last_position))
    batch.slots.copy_(pages * spec.page_size + positions % spec.page_size)


class PagedSlotsSpec(Spec, frozen=True):
    """The spec of `paged_slots`: the entries in a page, and the tokens that make an entry."""

    page_size: int
    ratio: int


class StateSlotsSpec(Spec, frozen=True):
    """The spec of `state_slots`: the tokens between checkpoints, and a request's working slots."""

    page_size: int
    working: int


def _slot_trials(samples: Samples, page_size: int) -> Iterator[tuple[Batch, Tensor]]:
    """Batches to fill in, each with its requests' lengths. Half of the table's entries are 0."""
    table = samples.integers(9000, 5, 740) * samples.integers(2, 5, 740)
    boundary = min(2 * page_size, 600)
    mixed = [(3, 300, 695), (0, 17, 17), (1, 1, boundary + 1), (2, 4, boundary), (4, 2, 2)]
    decodes = [[(n % 4, 1, 1 + n % 600) for n in range(size)] for size in samples.token_counts(9)]
    for requests in (mixed, *decodes):
        rows, counts, lengths = zip(*requests, strict=True)
        slots, starts = samples.integers(9, sum(counts)), samples.tensor([0, *accumulate(counts)])
        own, initial = samples.integers(9, 2, len(rows))
        batch = Batch(slots, slots, slots, starts, own, samples.tensor(rows), table, initial)
        yield batch, samples.tensor(lengths)


def _per_token(batch: Batch, values: Tensor) -> Tensor:
    return values.repeat_interleave(batch.query_starts.diff(), output_size=len(batch.slots))


def _token_lengths(batch: Batch, lengths: Tensor) -> Tensor:
    """Each token's position plus one. `batch.positions` will not do: it is clamped for drafts."""
    counts = torch.arange(1, len(batch.slots) + 1, dtype=torch.int32, device=lengths.device)
    return counts + _per_token(batch, lengths - batch.query_starts[1:])


def _try_paged_slots(fill: Any, spec: PagedSlotsSpec, samples: Samples) -> Iterator[Any]:
    for batch, lengths in _slot_trials(samples, spec.page_size * spec.ratio):
        fill(batch, lengths, spec)
        yield batch.slots, batch.context_lens


@op(PagedSlotsSpec, _try_paged_slots)
def paged_slots(batch: Batch, lengths: Tensor, spec: PagedSlotsSpec) -> None:
    """Fill in the `slots` and `context_lens` of a window or compressed group, after `advance` has
    found the requests' `lengths`.

    Its lengths count entries, and a token has slot 0 unless it completes one.
    """
    token_lengths, size = _token_lengths(batch, lengths), spec.page_size
    entries = (token_lengths - 1) // spec.ratio
    pages = batch.page_table[_per_token(batch, batch.rows), entries // size]
    batch.slots.copy_((pages * size + entries % size) * (token_lengths % spec.ratio == 0))
    batch.context_lens.copy_(lengths // spec.ratio)


def _try_state_slots(fill: Any, spec: StateSlotsSpec, samples: Samples) -> Iterator[Any]:
    for verifying in (False, True):
        for batch, lengths in _slot_trials(samples, spec.page_size):
            fill(batch, lengths, verifying, spec)
            yield batch.slots, batch.initial_slots


@op(StateSlotsSpec, _try_state_slots)
def state_slots(batch: Batch, lengths: Tensor, verifying: bool, spec: StateSlotsSpec) -> None:
    """Fill in the `initial_slots` that requests start from, and the `slots` that tokens store to.

    The state after n tokens is in the checkpoint slot for that length, if the scheduler gave it
    one, and otherwise in working slot n mod `spec.working`. While `verifying` drafts, every token
    stores its state. Rejecting a draft then only shortens the request, as it does for KV.
    """
    assert batch.initial_slots is not None

    def slots_at(rows: Tensor, lengths: Tensor, needed: Tensor | bool) -> Tensor:
        """A working slot is used only if it is `needed`. Slot 0 stores nothing."""
        column = spec.working - 1 + lengths // spec.page_size
        checkpoint = batch.page_table[rows, column] * (lengths % spec.page_size == 0)
        own = batch.page_table[rows, lengths % spec.working] * needed
        return checkpoint.where(checkpoint > 0, own)

    before = lengths - batch.query_starts.diff()
    batch.initial_slots.copy_(slots_at(batch.rows, before, True) * (before > 0))
    token_lengths = _token_lengths(batch, lengths)
    needed = verifying or token_lengths == _per_token(batch, lengths)
    batch.slots.copy_(slots_at(_per_token(batch, batch.rows), token_lengths, needed))
