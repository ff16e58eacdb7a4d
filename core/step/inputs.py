"""The op that makes a step's inputs from what the device knows of each request."""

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
