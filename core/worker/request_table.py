from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from core.messages import Sampling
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
        # A state group has a column for each working slot, and then one for each page boundary.
        shape = (cache_groups, rows, decode_tokens(lookahead) + length // self.page_size)
        self.page_tables = platform.zeros(shape, torch.int32)
        self.sampling = [Sampling(0)] * rows
        self.prompt_lens = [0] * rows

    def update(self, scheduled: SchedulerOutput) -> None:
        """Enter a step's new requests and new pages."""
        for new in scheduled.admissions:
            row = new.row
            self.sampling[row], self.prompt_lens[row] = new.sampling, new.prompt_len
            self.tokens[row, : len(new.tokens)] = upload_ints(self._stream, new.tokens)
            self.page_tables[:, row].fill_(NULL_PAGE)
            for group, pages in enumerate(new.pages):
                self.page_tables[group, row, : len(pages)] = upload_ints(self._stream, pages)
            self.computed[row].fill_(new.computed)
            self.draft_counts[row].zero_()
        if scheduled.new_pages:
            groups, rows, columns, page_ids = upload_ints(self._stream, scheduled.new_pages).T
            self.page_tables[groups, rows, columns] = page_ids

    def write_drafts(self, rows: Tensor, after: Tensor, drafts: Tensor, counts: Tensor) -> None:
        """Write drafts [rows, n] behind the positions `after`. Each row then has `counts`."""
        ahead = torch.arange(1, drafts.shape[1] + 1, dtype=torch.int32, device=drafts.device)
        self.tokens[rows[:, None], after[:, None] + ahead] = drafts
        self.draft_counts[rows] = counts

    def export_rows(self, rows: Tensor) -> Tensor:
        """For each row: its number, its computed length, and its newest token with its drafts."""
        ahead = torch.arange(self.lookahead + 1, dtype=torch.int32, device=rows.device)
        rows, computed = rows[:, None], self.computed[rows][:, None]
        return torch.cat([rows, computed, self.tokens[rows, computed + ahead]], dim=1)

    def import_rows(self, exported: list[list[int]]) -> None:
        """On a pipeline stage that does not sample, catch up with the stage that does."""
        table = upload_ints(self._stream, exported)
        self.computed[table[:, 0]] = table[:, 1]
        ahead = torch.arange(table.shape[1] - 2, dtype=torch.int32, device=table.device)
        self.tokens[table[:, :1], table[:, 1:2] + ahead] = table[:, 2:]
