"""The op that gives the text after an image its positions under multimodal rope."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from torch import Tensor

from core.ops import Samples, Spec, op
from core.step.batch import Batch


def _try_offset_positions(fill: Any, spec: Spec, samples: Samples) -> Iterator[Any]:
    offsets = -samples.integers(900, 5)
    decodes = [([n % 5 for n in range(size)], [1] * size) for size in samples.token_counts(1, 7)]
    for rows, counts in (([3, 0, 4, 1, 4], [300, 17, 2, 1, 2]), *decodes):
        positions, out = samples.integers(5000, 2, sum(counts))
        starts, own = samples.tensor([0, *accumulate(counts)]), samples.tensor(rows)
        batch = Batch(positions, positions, positions, starts, own, own, own, rope_positions=out)
        fill(batch, offsets)
        yield out


@op(Spec, _try_offset_positions)
def offset_positions(batch: Batch, offsets: Tensor) -> None:
    """Fill in `batch.rope_positions`: each token's position, plus the offset of its row."""
    assert batch.rope_positions is not None
    counts, tokens = batch.query_starts.diff(), len(batch.positions)
    per_token = offsets[batch.rows].repeat_interleave(counts, output_size=tokens)
    batch.rope_positions.copy_(batch.positions + per_token)
