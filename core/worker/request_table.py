from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from core.platforms import Platform, Stream
from core.step.lookahead import decode_tokens, max_overrun
from core.step.schedule import NULL_PAGE, SchedulerOutput


def upload_ints(stream: Stream, values: Sequence[object] | np.ndarray) -> Tensor:
    return stream.upload(np.asarray(values, dtype=np.int32))


class RequestTable:
    """All that a rank knows of the running requests, with a row for each.

    Tokens, lengths and page tables are on the device. A step reads its inputs from here and writes
    its samples back, so it can be launched before the host has seen the result of the one before.
    A request's drafts lie after its newest token.
    """

    def __init__(
        self,
        platform: Platform,
        stream: Stream,
        *,
        max_requests: int,
        max_model_len: int,
        lookahead: int,
        cache_groups: int,
    ) -> None:
        self._stream = stream
        self.max_model_len, self.lookahead = max_model_len, lookahead
        self.page_size = platform.settings.block_size
        self.max_requests = max_requests
        self.null_row = max_requests
        """The row for padding. It is always empty, and all its pages are the null page."""
        # Drafts can carry a request past its end before the host knows. Those tokens are dropped.
        rows, length = max_requests + 1, max_model_len + max_overrun(lookahead)
        self.tokens = platform.zeros((rows, length), torch.int32)
        self.computed = platform.zeros((rows,), torch.int32)
        self.draft_counts = platform.zeros((rows,), torch.int32)
        self.seeds = platform.zeros((rows,), torch.int64)
        # A state group has a column for each working slot, and then one for each page boundary.
        shape = (cache_groups, rows, decode_tokens(lookahead) + length // self.page_size)
        self.page_tables = platform.zeros(shape, torch.int32)
        self.host_seeds, self.controls = np.zeros(rows, np.int64), np.zeros((4, rows), np.float32)
        """On the host: the seeds, and the temperature, top_k, top_p and min_p."""
        self.prefilled = [0] * rows
        """On the host: a prefilling request's length, including the chunk in the current step."""

    def update(self, scheduled: SchedulerOutput) -> None:
        """Enter a step's new requests, and count its prefill chunks."""
        if scheduled.admissions:
            self._admit(scheduled)
        if len(scheduled.sampled) < sum(scheduled.token_counts):
            for row, count in zip(scheduled.rows, scheduled.token_counts, strict=True):
                self.prefilled[row] += count

    def _admit(self, scheduled: SchedulerOutput) -> None:
        stream, admissions = self._stream, scheduled.admissions
        columns = max((len(pages) for new in admissions for pages in new.pages), default=0)
        shape = (len(admissions), len(self.page_tables), columns)
        page_tables = np.full(shape, NULL_PAGE, np.int32)
        for new, tables in zip(admissions, page_tables, strict=True):
            tokens = np.array(new.tokens, np.int32)
            stream.upload_into(self.tokens[new.row, : len(tokens)], tokens)
            for own, pages in zip(tables, new.pages, strict=False):
                own[: len(pages)] = pages
            p = new.sampling
            self.controls[:, new.row] = p.temperature, p.top_k, p.top_p, p.min_p
            self.prefilled[new.row], self.host_seeds[new.row] = new.computed, p.seed
        numbers = [(new.row, new.computed, new.sampling.seed) for new in admissions]
        rows, computed, seeds = stream.upload(np.array(numbers, np.int64)).T
        self.page_tables.index_fill_(1, rows, NULL_PAGE)
        self.page_tables[:, rows, :columns] = stream.upload(page_tables).transpose(0, 1)
        self.computed[rows], self.seeds[rows] = computed.int(), seeds
        self.draft_counts.index_fill_(0, rows, 0)

    def locate_pages(self, new_pages: list[tuple[int, int, int, int]]) -> np.ndarray:
        """Return the new pages' places in the flattened page tables, and the pages: [2, pages]."""
        groups, rows, columns, pages = np.array(new_pages, np.int32).reshape(-1, 4).T
        return np.stack(
            [np.ravel_multi_index((groups, rows, columns), self.page_tables.shape), pages]
        )

    def set_pages(self, places: Tensor, pages: Tensor) -> None:
        self.page_tables.view(-1)[places] = pages

    def add_pages(self, new_pages: list[tuple[int, int, int, int]]) -> None:
        if new_pages:
            self.set_pages(*upload_ints(self._stream, self.locate_pages(new_pages)))

    def write_drafts(self, rows: Tensor, after: Tensor, drafts: Tensor, counts: Tensor) -> None:
        """Write drafts [rows, n] behind the positions `after`. Each row then has `counts`."""
        ahead = torch.arange(1, drafts.shape[1] + 1, dtype=torch.int32, device=drafts.device)
        self.tokens[rows[:, None], after[:, None] + ahead] = drafts
        self.draft_counts[rows] = counts

    def export_rows(self, host_rows: list[int]) -> Tensor:
        """For each row: its number, its computed length, and its newest token with its drafts."""
        rows = upload_ints(self._stream, host_rows)[:, None]
        ahead = torch.arange(self.lookahead + 1, dtype=torch.int32, device=rows.device)
        computed = self.computed[rows]
        return torch.cat([rows, computed, self.tokens[rows, computed + ahead]], dim=1)

    def import_rows(self, exported: list[list[int]]) -> None:
        """On a pipeline stage that does not sample, catch up with the stage that does."""
        table = upload_ints(self._stream, exported)
        self.computed[table[:, 0]] = table[:, 1]
        ahead = torch.arange(table.shape[1] - 2, dtype=torch.int32, device=table.device)
        self.tokens[table[:, :1], table[:, 1:2] + ahead] = table[:, 2:]
