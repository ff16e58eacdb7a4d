"""Input preparation: from the rows and counts that the scheduler chose to the model's `Batch`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.platforms import Platform, Stream
from core.step.batch import Batch, Prefill, find_prefills
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens
from core.step.pages import cdiv
from core.step.schedule import NULL_PAGE, SchedulerOutput
from core.worker.messages import TokenSpan
from core.worker.request_table import RequestTable, upload_ints
from core.worker.sites import StepSites
from core.worker.upload_buffer import UploadBuffer

DecodeShape = tuple[int, int]
"""The size of a decode step: its requests, and the tokens that each of them runs."""

_PADDING_LEN = 64  # the most tokens in each of the empty requests that pad a step with prefills
_CONTROLS = ("temperature", "top_k", "top_p", "min_p")


class StepInputs(NamedTuple):
    """A step whose rows and counts are on the device. Its batch is complete after `fill`."""

    batch: Batch
    fill: Callable[[], None]
    """Derives the tokens, positions and slots, and advances the requests' computed lengths."""
    decoding: bool
    shape: DecodeShape | int | None
    """Which graphs run it: a decode's, the piecewise ones for so many tokens, or none."""
    fills_in_graph: bool = False


class SampledRequests(NamedTuple):
    """The requests that sample in a step, padded with the null row."""

    rows: Tensor
    last_tokens: Tensor
    """The index in the batch of each one's last token."""
    last_accepted: Tensor
    """The same, without the drafts that were rejected. Verification fills it in."""
    parameters: tuple[Tensor, ...]
    """Their temperatures, top_k, top_p, min_p and seeds, as the `sample` op takes them."""


class InputBuilder:
    """Derives a step's tokens, positions and cache slots on the device, for every cache group.

    Every step's tensors are the starts of the same buffers, so graphs can read them.
    """

    def __init__(
        self,
        sites: StepSites,
        table: RequestTable,
        platform: Platform,
        stream: Stream,
        groups: Sequence[CacheGroup],
        token_budget: int,
        fill_rope_positions: Callable[[Batch], None] | None = None,
    ) -> None:
        """The batches that it returns describe the first of `groups`, and hold the others'."""
        self._fill_rope_positions = fill_rope_positions
        self._sites, self._table, self._groups = sites, table, groups
        self._padding_len = min(_PADDING_LEN, table.max_model_len)
        tokens = max(token_budget, table.max_requests * decode_tokens(table.lookahead))
        requests = table.max_requests + cdiv(tokens, self._padding_len)
        self._max_pages = table.max_requests * len(groups)
        self._uploads = UploadBuffer(
            platform,
            stream,
            rows=requests,
            query_starts=requests + 1,
            sampled_rows=table.max_requests,
            last_tokens=table.max_requests,
            seeds=2 * table.max_requests,
            **dict.fromkeys(_CONTROLS, table.max_requests),
            page_places=self._max_pages,
            pages=self._max_pages,
        )
        self._ramp = np.arange(requests + 1, dtype=np.int32)

        def zeros(count: int, size: int) -> list[Tensor]:
            return [platform.zeros((size,), torch.int32) for _ in range(count)]

        self._token_ids, self._positions, self._token_rows, self._span_ends = zeros(4, tokens)
        self._slots, self._context_lens = zeros(len(groups), tokens), zeros(len(groups), requests)
        self._rope_positions = zeros(1, tokens)[0] if fill_rope_positions else None
        self._initial_slots, self._last_accepted = zeros(2, requests + 1)
        self._even_starts = zeros(decode_tokens(table.lookahead), requests + 1)
        for width, starts in enumerate(self._even_starts, 1):
            stream.upload_into(starts, self._ramp * width)
        self._stream = stream
        self._decode_batches: dict[DecodeShape, Batch] = {}
        self._sampled: dict[int, SampledRequests] = {}
        self._uploaded: object = None  # what the last upload was made of, if that was a decode

    def decode(
        self, scheduled: SchedulerOutput, shape: DecodeShape, graph: bool, whole_steps: bool
    ) -> StepInputs:
        """Upload a step in which every request runs `shape[1]` tokens, padded to `shape[0]`."""
        (size, width), uploads = shape, self._uploads
        in_graph = graph and whole_steps
        pages = scheduled.new_pages[: self._max_pages] if in_graph else []
        self._table.add_pages(scheduled.new_pages[len(pages) :])
        # While the same requests decode within their pages, there is nothing to upload.
        contents = (shape, scheduled.rows, scheduled.sampled, pages, in_graph)
        if scheduled.admissions or contents != self._uploaded:
            uploads.write("rows", scheduled.rows, self._table.null_row)
            uploads.write("query_starts", self._ramp[: size + 1] * width)
            if in_graph:
                self._write_new_pages(pages)
            self._upload(scheduled, width)
            self._uploaded = contents
        if not (batch := self._decode_batches.get(shape)):
            batch = self._decode_batches[shape] = self._batch(size, size * width, ())

        def fill() -> None:
            if in_graph:
                self._table.set_pages(uploads.device["page_places"], uploads.device["pages"])
            self._fill(batch, self._table.computed, verifying=width > 1)

        return StepInputs(batch, fill, True, shape if graph else None, in_graph)

    def mixed(self, scheduled: SchedulerOutput, tokens: int, graph: bool) -> StepInputs:
        """Upload a step with prefills, padded to `tokens` with requests of the null row."""
        table, rows, counts = self._table, scheduled.rows, scheduled.token_counts
        whole, rest = divmod(tokens - sum(counts), self._padding_len)
        padding = [self._padding_len] * whole + [rest] * bool(rest)
        lengths = [table.prefilled[row] for row in rows] + padding
        rows, counts = rows + [table.null_row] * len(padding), counts + padding
        self._uploads.write("rows", rows)
        self._uploads.write("query_starts", [0, *accumulate(counts)])
        table.add_pages(scheduled.new_pages)
        self._upload(scheduled, 1)
        self._uploaded = None
        if table.lookahead:
            token_rows = np.array(rows, np.int32).repeat(counts)
            self._stream.upload_into(self._token_rows[:tokens], token_rows)
        batch = self._batch(len(rows), tokens, find_prefills(counts, lengths))
        fill = partial(self._fill, batch, table.computed)
        return StepInputs(batch, fill, False, tokens if graph else None)

    def sampled(self, size: int) -> SampledRequests:
        """The requests that sample in the step that was uploaded last, padded to `size`."""
        if size not in self._sampled:
            uploaded = self._uploads.device
            controls = (uploaded[name].view(torch.float32)[:size] for name in _CONTROLS)
            self._sampled[size] = SampledRequests(
                uploaded["sampled_rows"][:size],
                uploaded["last_tokens"][:size],
                self._last_accepted[:size],
                (*controls, uploaded["seeds"].view(torch.int64)[:size]),
            )
        return self._sampled[size]

    def draft_batch(self, rows: Tensor, starts: Tensor, width: int) -> Batch:
        """For a drafter: a batch of `width` tokens for each row, from its position in `starts`.

        It advances `starts`, and takes the place of the step's own batch.
        """
        batch = self._batch(len(rows), len(rows) * width, (), rows, self._even_starts[width - 1])
        self._fill(batch, starts)
        return batch

    def two_way(self, batch: Batch) -> Batch:
        """The same `draft_batch`, in which each request's tokens all see each other."""
        ends = self._span_ends[: len(batch.slots)]
        ends.view(len(batch.rows), -1).copy_(batch.context_lens[:, None])
        groups = {group: replace(own, span_ends=ends) for group, own in batch.groups.items()}
        return replace(batch, span_ends=ends, groups=groups)

    def spans(self, spans: Sequence[TokenSpan]) -> Batch:
        """As `draft_batch`, for tokens that the host has chosen. It cannot be captured."""
        rows, firsts, counts = zip(*spans, strict=True)
        starts = np.zeros(len(self._table.computed), np.int32)
        starts[list(rows)] = firsts
        prefills = find_prefills(counts, [first + count for _, first, count in spans])
        layout = (upload_ints(self._stream, each) for each in (rows, [0, *accumulate(counts)]))
        batch = self._batch(len(rows), sum(counts), prefills, *layout)
        self._fill(batch, upload_ints(self._stream, starts))
        return batch

    def shift(self, batch: Batch, rows: Tensor | None) -> None:
        """Replace each token by the one that follows it.

        `rows` are those of a batch of decodes. A step with prefills has uploaded every token's row.
        """
        tokens = len(batch.slots)
        if rows is None:
            rows = self._token_rows[:tokens]
        elif tokens > len(rows):
            rows = rows.repeat_interleave(tokens // len(rows))
        batch.token_ids.copy_(self._table.tokens[rows, batch.positions + 1])

    def _write_new_pages(self, new_pages: list[tuple[int, int, int, int]]) -> None:
        """Let the graph enter the new pages. Its spare entries write the null row's null page."""
        table = self._table
        places, pages = table.locate_pages(new_pages)
        self._uploads.write("page_places", places, table.null_row * table.page_tables.stride(1))
        self._uploads.write("pages", pages, NULL_PAGE)

    def _upload(self, scheduled: SchedulerOutput, width: int) -> None:
        """Add the requests that sample, with their parameters, and upload everything."""
        uploads, count = self._uploads, len(scheduled.sampled)
        # Usually they are the first requests, and a slice will do.
        leading = not count or scheduled.sampled[-1] == count - 1
        sampled = slice(count) if leading else scheduled.sampled
        uploads.write("sampled_rows", uploads.host["rows"][sampled], self._table.null_row)
        uploads.write("last_tokens", uploads.host["query_starts"][1:][sampled] - 1, width - 1)
        rows = uploads.host["sampled_rows"]
        uploads.write("seeds", self._table.host_seeds[rows].view(np.int32))
        for name, values in zip(_CONTROLS, self._table.controls[:, rows], strict=True):
            uploads.write(name, values.view(np.int32))
        uploads.upload()

    def _batch(
        self,
        requests: int,
        tokens: int,
        prefills: tuple[Prefill, ...],
        rows: Tensor | None = None,
        query_starts: Tensor | None = None,
    ) -> Batch:
        """Cut a batch from the buffers. By default it has the uploaded rows and query starts."""
        uploaded, tables = self._uploads.device, self._table.page_tables
        first = Batch(
            token_ids=self._token_ids[:tokens],
            positions=self._positions[:tokens],
            slots=self._slots[0][:tokens],
            query_starts=(uploaded["query_starts"] if query_starts is None else query_starts)[
                : requests + 1
            ],
            context_lens=self._context_lens[0][:requests],
            rows=uploaded["rows"][:requests] if rows is None else rows,
            page_table=tables[0],
            prefills=prefills,
            rope_positions=None if self._rope_positions is None else self._rope_positions[:tokens],
        )
        groups = {}
        for number, group in enumerate(self._groups[1:], 1):
            own = replace(first, slots=self._slots[number][:tokens], page_table=tables[number])
            if group.kind == "state":
                groups[group] = replace(own, initial_slots=self._initial_slots[:requests])
            else:
                groups[group] = replace(own, context_lens=self._context_lens[number][:requests])
        return replace(first, groups=groups) if groups else first

    def _fill(self, batch: Batch, computed: Tensor, verifying: bool = False) -> None:
        site, table = self._sites.advance, self._table
        site.run(batch, table.tokens, computed, table.max_model_len - 1, site.spec)
        if self._fill_rope_positions:
            self._fill_rope_positions(batch)
        for group, own in batch.groups.items():
            if slots := self._sites.slots.get(group):  # another stage may have the only layers
                options = (verifying,) if group.kind == "state" else ()
                slots.run(own, batch.context_lens, *options, slots.spec)
