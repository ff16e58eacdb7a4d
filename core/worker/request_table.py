from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from core.attention import Batch
from core.ops import Site
from core.platforms import Platform, Stream
from core.step.schedule import NULL_PAGE, SchedulerOutput


def upload_ints(stream: Stream, values: Sequence[object] | np.ndarray) -> Tensor:
    return stream.upload(np.asarray(values, dtype=np.int32))


class RequestTable:
    """Each running request's tokens, computed length and pages, on the device.

    A step reads its inputs from here and writes its samples back, so it can be launched before the
    host has seen the result of the one before. Drafts lie after a row's newest token.
    """

    def __init__(
        self,
        advance: Site,
        platform: Platform,
        stream: Stream,
        count: int,
        max_model_len: int,
        lookahead: int,
    ) -> None:
        self._advance, self._stream = advance, stream
        # By requests and tokens for each: a decoding step's batch, and the rows that it names.
        self._fixed: dict[tuple[int, int], tuple[Batch, list[int]]] = {}
        self._page_size = platform.settings.block_size
        self.max_model_len = max_model_len
        self.null = count  # for padding: always empty, and its pages are all the null page
        # Drafts can carry a request past its end before the host knows. Those tokens are dropped.
        width = max_model_len + 4 * (lookahead + 1)
        self.tokens = platform.zeros((count + 1, width), torch.int32)
        self.computed = platform.zeros((count + 1,), torch.int32)
        self.offered = platform.zeros((count + 1,), torch.int32)
        self._page_table = platform.zeros((count + 1, -(-width // self._page_size)), torch.int32)

    def update(self, plan: SchedulerOutput) -> None:
        for new in plan.admissions:
            self.tokens[new.row, : len(new.tokens)] = upload_ints(self._stream, new.tokens)
            self._page_table[new.row].fill_(NULL_PAGE)
            self._page_table[new.row, : len(new.pages)] = upload_ints(self._stream, new.pages)
            self.computed[new.row].fill_(new.computed)
            self.offered[new.row].zero_()
        if plan.new_pages:
            rows, indices, pages = upload_ints(self._stream, plan.new_pages).T
            self._page_table[rows, indices] = pages

    def advance(self, rows: list[int], counts: list[int], decoding: bool) -> Batch:
        """The next `counts` tokens of `rows`, which from now on count as computed."""
        batch = self._fixed_batch(rows, counts) if decoding else self._blank_batch(rows, counts)
        site = self._advance
        site.run(batch, self.tokens, self.computed, self.max_model_len - 1, site.spec)
        return batch

    def _blank_batch(self, rows: list[int], counts: list[int]) -> Batch:
        starts = [0, *accumulate(counts)]
        given = upload_ints(self._stream, rows + starts)  # as one copy
        sizes = [*[starts[-1]] * 3, len(rows)]
        ids, positions, slots, lengths = (given.new_empty(size) for size in sizes)
        row, start = given.split_with_sizes([len(rows), len(starts)])
        return Batch(ids, positions, slots, start, lengths, row, self._page_table)

    def _fixed_batch(self, rows: list[int], counts: list[int]) -> Batch:
        """Always the same for one size. While its requests stay the same, nothing is uploaded."""
        key = (len(rows), counts[0])
        batch, named = self._fixed.get(key) or (self._blank_batch(rows, counts), rows)
        if named != rows:
            batch.rows.copy_(upload_ints(self._stream, rows))
        self._fixed[key] = (batch, rows)
        return batch

    def news(self, rows: Tensor, lookahead: int) -> Tensor:
        """For each row: itself, its computed length, and the tokens from there on."""
        ahead = torch.arange(lookahead + 1, dtype=torch.int32, device=rows.device)
        rows, computed = rows[:, None], self.computed[rows][:, None]
        return torch.cat([rows, computed, self.tokens[rows, computed + ahead]], dim=1)

    def learn(self, news: list[list[int]]) -> None:
        """On a stage that does not sample, catch up with the one that does."""
        table = upload_ints(self._stream, news)
        self.computed[table[:, 0]] = table[:, 1]
        ahead = torch.arange(table.shape[1] - 2, dtype=torch.int32, device=table.device)
        self.tokens[table[:, :1], table[:, 1:2] + ahead] = table[:, 2:]

    def single_tokens(self, rows: Tensor, positions: Tensor) -> Batch:
        """A batch of one token from each row. Nothing counts as computed."""
        pages = self._page_table[rows, positions // self._page_size]
        return Batch(
            token_ids=self.tokens[rows, positions],
            positions=positions.clamp(max=self.max_model_len - 1),
            slots=pages * self._page_size + positions % self._page_size,
            query_starts=upload_ints(self._stream, np.arange(len(rows) + 1)),
            context_lens=positions + 1,
            rows=rows,
            page_table=self._page_table,
        )

    def tokens_after(self, batch: Batch) -> Tensor:
        """The token that follows each of the batch's."""
        rows = batch.rows.repeat_interleave(batch.query_starts.diff(), output_size=len(batch.slots))
        return self.tokens[rows, batch.positions + 1]

    def offer(self, rows: Tensor, after: Tensor, drafts: Tensor, offered: Tensor) -> None:
        """Write drafts [rows, n] behind the positions `after`. Each row now has `offered`."""
        ahead = torch.arange(1, drafts.shape[1] + 1, dtype=torch.int32, device=drafts.device)
        self.tokens[rows[:, None], after[:, None] + ahead] = drafts
        self.offered[rows] = offered
