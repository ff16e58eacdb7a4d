"""The steps that an attention backend is tried on."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from core.attention.backend import AttentionBackend, Cache
from core.ops import Samples, rope
from core.step.batch import Batch

# Tokens per request in each step: ragged prefills, a chunk beside decodes, decodes past 1,000
# tokens of context, and one request alone.
_STEPS = ((700, 1, 37), (333, 1, 2), (1, 1, 1), (1, 0, 0))


def rotated(
    backend: AttentionBackend,
    samples: Samples,
    batch: Batch,
    q: Tensor,
    k: Tensor,
    width: int,
    positions: int = 1100,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """q and k [tokens, heads, dim] as the backend takes them, and any inputs to add."""
    if not width:
        return q, k, []
    # Halves multiply exactly, so every backend rounds the same keys into the cache.
    table = (samples.integers(5, positions, width) - 2) / 2
    if backend.rotates:
        return q, k, [table]
    q, k = rope(q, k, batch.positions, table, backend.spec.interleaved)
    return q, k, []


def trial_steps(backend: AttentionBackend, samples: Samples) -> Iterator[tuple[Batch, Cache]]:
    """Consecutive steps of three requests, whose pages lie shuffled in a cache full of noise."""
    spec = backend.spec.cache
    size = spec.page_size
    per_row = -(-sum(step[0] for step in _STEPS) // size)
    pages = torch.randperm(3 * per_row, generator=samples.generator).view(3, per_row) + 1
    table = pages.tolist()
    dtype, shapes = getattr(torch, spec.dtype), backend.page_shapes()
    tensors = {
        name: torch.full((pages.numel() + 1, *shape), 9.0, device=samples.device).to(dtype)
        for name, shape in shapes.items()
    }
    scales = {
        name: 0.5**i / 16 if dtype.itemsize == 1 else 1.0
        for i, (name, _, _) in enumerate(spec.tensors)
    }
    cache = Cache(tensors, scales)
    lengths = [0, 0, 0]
    for counts in _STEPS:
        rows = [row for row in (2, 0, 1) if counts[row]]
        tokens = [(row, lengths[row] + i) for row in rows for i in range(counts[row])]
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
        batch = Batch(
            token_ids=samples.tensor([0] * len(tokens)),
            positions=samples.tensor([at for _, at in tokens]),
            slots=samples.tensor([table[row][at // size] * size + at % size for row, at in tokens]),
            query_starts=samples.tensor([0, *accumulate(counts[row] for row in rows)]),
            context_lens=samples.tensor([lengths[row] for row in rows]),
            rows=samples.tensor(rows),
            page_table=samples.tensor(table),
        )
        backend.prepare(batch)
        yield batch, cache
