"""Input preparation: from the rows and counts that the scheduler chose to the model's `Batch`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from core.ops import Site
from core.platforms import Stream
from core.step.batch import Batch
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens
from core.worker.request_table import RequestTable, upload_ints

DecodeShape = tuple[int, int]
"""The size of a decode step: its requests, and the tokens that each of them runs."""


class InputBuilder:
    """Derives a step's tokens, positions and cache slots on the device, for every cache group."""

    def __init__(
        self, advance: Site, table: RequestTable, stream: Stream, groups: Sequence[CacheGroup]
    ) -> None:
        """The batch that it returns describes the first of `groups`, and holds the others'."""
        self._advance_site, self._table, self._stream = advance, table, stream
        self._page_table, *others = table.page_tables.unbind()
        self._other_tables = dict(zip(groups[1:], others, strict=True))
        self._decode_batches: dict[DecodeShape, tuple[Batch, list[int]]] = {}  # with their rows

    def prefill(self, rows: list[int], counts: list[int]) -> Batch:
        """Build a prefill or mixed batch from the next `counts` tokens of `rows`, and advance their
        computed lengths."""
        batch = self._empty_batch(rows, counts)
        self._fill(batch, self._table.computed, verifying=False)
        return batch

    def decode(self, rows: list[int], shape: DecodeShape) -> Batch:
        """As `prefill`, but always in the same tensors for one shape, as a captured step needs.

        While the same requests decode, nothing is uploaded.
        """
        if shape not in self._decode_batches:
            self._decode_batches[shape] = self._empty_batch(rows, [shape[1]] * shape[0]), rows
        batch, previous_rows = self._decode_batches[shape]
        if previous_rows != rows:
            batch.rows.copy_(upload_ints(self._stream, rows))
            self._decode_batches[shape] = batch, rows
        self._fill(batch, self._table.computed, verifying=shape[1] > 1)
        return batch

    def single_tokens(self, host_rows: list[int], positions: Tensor) -> Batch:
        """A batch of the token at `positions` of each row. Nothing counts as computed."""
        batch = self._empty_batch(host_rows, [1] * len(host_rows))
        computed = torch.zeros_like(self._table.computed)
        computed[batch.rows] = positions.int()
        self._fill(batch, computed, verifying=False)
        return batch

    def shifted(self, batch: Batch) -> Batch:
        """The batch with each token replaced by the one that follows it."""
        return replace(batch, token_ids=self._table.tokens[_token_rows(batch), batch.positions + 1])

    def _empty_batch(self, rows: list[int], counts: list[int]) -> Batch:
        starts = [0, *accumulate(counts)]
        uploaded = upload_ints(self._stream, rows + starts)  # as one copy
        row_ids, query_starts = uploaded.split_with_sizes([len(rows), len(starts)])
        ids, positions, slots = (uploaded.new_empty(starts[-1]) for _ in range(3))
        lengths = torch.empty_like(row_ids)
        batch = Batch(ids, positions, slots, query_starts, lengths, row_ids, self._page_table)
        if not self._other_tables:
            return batch
        groups = {
            group: replace(
                batch,
                slots=torch.empty_like(slots),
                context_lens=torch.empty_like(lengths) if group.kind == "compressed" else lengths,
                page_table=page_table,
                initial_slots=torch.empty_like(lengths) if group.kind == "state" else None,
            )
            for group, page_table in self._other_tables.items()
        }
        return replace(batch, groups=groups)

    def _fill(self, batch: Batch, computed: Tensor, verifying: bool) -> None:
        for group, own in batch.groups.items():
            if group.kind == "window":  # its pages are addressed as a full group's are
                self._advance(own, computed.clone())
        self._advance(batch, computed)
        for group, own in batch.groups.items():
            if group.kind == "state":
                self._fill_state_slots(own, verifying)
            elif group.kind == "compressed":
                self._fill_compressed_slots(own, batch, group)

    def _advance(self, batch: Batch, computed: Tensor) -> None:
        site, table = self._advance_site, self._table
        site.run(batch, table.tokens, computed, table.max_model_len - 1, site.spec)

    def _fill_state_slots(self, batch: Batch, verifying: bool) -> None:
        """Choose the slot that each request starts from, and those that its tokens store to.

        The state after n tokens is in the checkpoint slot for that length, if the scheduler gave
        it one, and otherwise in working slot n mod (1 + lookahead). When drafts are verified, every
        token stores its state. Rejecting a draft then only shortens the request, as it does for KV.
        """
        assert batch.initial_slots is not None
        page_size, working = self._table.page_size, decode_tokens(self._table.lookahead)

        def slots_at(rows: Tensor, lengths: Tensor, needed: Tensor | bool) -> Tensor:
            """The slot for the state after `lengths` tokens: its checkpoint slot, or else a working
            slot if it is `needed`, or else 0, which stores nothing."""
            at_boundary = lengths % page_size == 0
            checkpoint = batch.page_table[rows, working - 1 + lengths // page_size] * at_boundary
            own = batch.page_table[rows, lengths % working] * needed
            return checkpoint.where(checkpoint > 0, own)

        before = batch.context_lens - batch.query_starts.diff()
        batch.initial_slots.copy_(slots_at(batch.rows, before, True) * (before > 0))
        if len(batch.slots) == len(batch.rows):
            batch.slots.copy_(slots_at(batch.rows, batch.context_lens, True))
            return
        lengths = _token_lengths(batch)
        needed = verifying or lengths == _per_token(batch, batch.context_lens)
        batch.slots.copy_(slots_at(_token_rows(batch), lengths, needed))

    def _fill_compressed_slots(self, batch: Batch, whole: Batch, group: CacheGroup) -> None:
        """Give a slot to each token that completes an entry. Lengths are counted in entries."""
        per_page = group.tokens_per_page(self._table.page_size) // group.ratio
        lengths = _token_lengths(whole)
        entries = (lengths - 1) // group.ratio
        pages = batch.page_table[_token_rows(whole), entries // per_page]
        batch.slots.copy_((pages * per_page + entries % per_page) * (lengths % group.ratio == 0))
        batch.context_lens.copy_(whole.context_lens // group.ratio)


def _per_token(batch: Batch, values: Tensor) -> Tensor:
    return values.repeat_interleave(batch.query_starts.diff(), output_size=len(batch.slots))


def _token_rows(batch: Batch) -> Tensor:
    return _per_token(batch, batch.rows)


def _token_lengths(batch: Batch) -> Tensor:
    """Each token's position plus one. `batch.positions` will not do: it is clamped for drafts."""
    counts = torch.arange(1, len(batch.slots) + 1, dtype=torch.int32, device=batch.slots.device)
    return counts + _per_token(batch, batch.context_lens - batch.query_starts[1:])
