from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from core.attention import Batch
from core.platforms import Platform, Stream
from core.scheduler.messages import Plan


def upload_ints(stream: Stream, values: Sequence[object] | np.ndarray) -> Tensor:
    return stream.upload(np.asarray(values, dtype=np.int32))


class Rows:
    """Each running request's tokens, computed length and pages, on the device.

    A step reads its inputs from here and writes its samples back, so it can be launched before the
    host has seen the result of the one before.
    """

    def __init__(self, platform: Platform, stream: Stream, count: int, max_model_len: int) -> None:
        self._stream = stream
        self._page_size = platform.settings.block_size
        self.null = count  # for padding: always empty, and its pages are all the null page
        self.tokens = platform.zeros((count + 1, max_model_len), torch.int32)
        self._computed = platform.zeros((count + 1,), torch.int32)
        pages = -(-max_model_len // self._page_size)
        self._page_table = platform.zeros((count + 1, pages), torch.int32)

    def update(self, plan: Plan) -> None:
        for new in plan.admissions:
            self.tokens[new.row, : len(new.tokens)] = upload_ints(self._stream, new.tokens)
            self._page_table[new.row, : len(new.pages)] = upload_ints(self._stream, new.pages)
            self._computed[new.row].fill_(new.computed)
        if plan.new_pages:
            rows, indices, pages = upload_ints(self._stream, plan.new_pages).T
            self._page_table[rows, indices] = pages

    def advance(self, rows: list[int], counts: list[int]) -> Batch:
        """The next `counts` tokens of `rows`, which from now on count as computed."""
        starts = np.cumsum([0, *counts])
        offsets = np.arange(starts[-1]) - np.repeat(starts[:-1], counts)
        parts = (rows, counts, starts, np.repeat(rows, counts), offsets)
        uploaded = upload_ints(self._stream, np.concatenate(parts))  # as one copy
        row, count, start, token_row, offset = uploaded.split_with_sizes([len(p) for p in parts])

        positions = self._computed[token_row] + offset
        pages = self._page_table[token_row, positions // self._page_size]
        context_lens = self._computed[row] + count
        self._computed[row] = context_lens
        self._computed[self.null].zero_()
        return Batch(
            token_ids=self.tokens[token_row, positions],
            positions=positions,
            slots=pages * self._page_size + positions % self._page_size,
            query_starts=start,
            context_lens=context_lens,
            rows=row,
            page_table=self._page_table,
        )
