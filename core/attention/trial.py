"""The steps that an attention backend is tried on.

A backend owns its cache's layout, so a trial cannot fill the cache itself. To reach long contexts
cheaply, a request starts as if from a prefix hit: its page table repeats the pages that the trial's
first prompt wrote.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from core.attention.backend import AttentionBackend, Cache, CacheSpec
from core.ops import Samples, rope
from core.step.batch import Batch, Prefill, find_prefills

_LONG_CONTEXT = 1024
_LONG_PREFILL = Prefill(600, 34_000)  # more than a backend copies out of the cache at once
_LARGEST_WINDOW = 1 << 17  # a larger one is not reached, since the reference reads all of it

_Step = dict[int, int]
"""The number of new tokens for each row of the page table."""


def rotated(
    backend: AttentionBackend, samples: Samples, batch: Batch, q: Tensor, k: Tensor, width: int
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return q and k [tokens, heads, dim] as the backend takes them, and any inputs to append."""
    if not width:
        return q, k, []
    # Multiples of a half multiply exactly, so every backend rounds the same keys into the cache.
    period = (samples.integers(5, 251, width) - 2) / 2
    positions = batch.page_table.shape[1] * backend.spec.cache.page_size
    table = period.repeat(-(-positions // len(period)), 1)
    if backend.rotates:
        return q, k, [table]
    rows = batch.positions if batch.rope_positions is None else batch.rope_positions
    q, k = rope(q, k, rows, table, backend.spec.interleaved)
    return q, k, []


def trial_steps(
    backend: AttentionBackend, samples: Samples, beyond: int = 0
) -> Iterator[tuple[Batch, Cache]]:
    """Yield consecutive steps over one cache, whose pages are shuffled and begin full of garbage.

    Some requests pass the cache's window, and the position `beyond`.
    """
    spec: CacheSpec = backend.spec.cache
    size, ratio = spec.page_size * spec.ratio, spec.ratio  # `size` counts tokens
    lengths, steps = _schedule(spec, beyond, samples.sizes)
    if samples.device.type != "cpu" and not (spec.window or beyond):  # a CPU would take minutes
        steps.append({1: 1, 2: 40, len(lengths): _LONG_PREFILL.tokens})
        lengths.append(_LONG_PREFILL.context_len // size * size)
    table, garbage = _page_table(lengths, steps, size, samples)
    cache = _garbage_cache(backend, samples, garbage + 1)
    for step in steps:
        for row in step if spec.window else ():  # as the engine releases pages out of the window
            table[row, : max(0, lengths[row] + 1 - spec.window) // size] = garbage  # type: ignore[operator]
        rows = [row for row, count in step.items() for _ in range(count)]
        positions = torch.tensor([lengths[row] + i for row, n in step.items() for i in range(n)])
        for row, count in step.items():
            lengths[row] += count
        slots = table[rows, positions // size] * spec.page_size + positions % size // ratio
        slots *= (positions + 1) % ratio == 0
        batch = Batch(
            token_ids=samples.tensor([0] * len(rows)),
            positions=positions.to(samples.device, torch.int32),
            slots=slots.to(samples.device, torch.int32),
            query_starts=samples.tensor([0, *accumulate(step.values())]),
            context_lens=samples.tensor([lengths[row] // ratio for row in step]),
            rows=samples.tensor(list(step)),
            page_table=table.to(samples.device, torch.int32),
            prefills=sample_prefills(list(step.values()), [lengths[row] for row in step]),
        )
        backend.prepare(batch)
        yield batch, cache


def sample_prefills(counts: list[int], lengths: list[int]) -> tuple[Prefill, ...]:
    """`Batch.prefills` for a made-up step. A few tokens for every request are taken as drafts."""
    drafts = len(set(counts)) == 1 and counts[0] <= 8
    return () if drafts else find_prefills(counts, lengths)


def _schedule(
    spec: CacheSpec, beyond: int, request_counts: tuple[int, ...]
) -> tuple[list[int], list[_Step]]:
    """Return the tokens that each row starts with, in whole pages, and the steps."""
    size = spec.page_size * spec.ratio
    window = spec.window if spec.window and spec.window <= _LARGEST_WINDOW else 1
    # A multiple of the window, so that row 3's prompt crosses from one attention chunk to the next.
    boundary = -(-max(_LONG_CONTEXT, beyond + 64, window + 64) // window) * window
    starts = [0, 0, 0, boundary - 17, boundary + window * 3 // 4]
    starts += [(0, 320, 130, 64)[row % 4] for row in range(max(request_counts, default=0))]
    lengths = [start // size * size for start in starts]
    steps = [
        {2: 37, 0: max(275, size + 19), 1: 1},  # prompts
        {1: 1, 4: 1, 2: 2, 0: 70, 3: boundary + 20 - lengths[3]},  # decodes before further chunks
        {2: 1, 4: 1, 0: 1, 3: 1, 1: 1},  # decodes
        {1: 3, 4: 3},  # drafts
        {4: 1},  # one long request, which a kernel splits the most
        *(dict.fromkeys(range(4, 4 + count), 1) for count in request_counts),
    ]
    return lengths, steps


def _page_table(
    lengths: list[int], steps: list[_Step], size: int, samples: Samples
) -> tuple[Tensor, int]:
    """Return the page table, and the last page of the cache, which is never written."""
    added = (sum(step.get(row, 0) for step in steps) for row in range(len(lengths)))
    counts = [-(-tokens // size) for tokens in added]
    own = (torch.randperm(sum(counts), generator=samples.generator) + 1).split(counts)
    written = own[0][: steps[0][0] // size]
    width = max(length // size + count for length, count in zip(lengths, counts, strict=True))
    garbage = sum(counts) + 1
    table = torch.full((len(lengths), width), garbage)
    for row, length, pages in zip(table, lengths, own, strict=True):
        cached = length // size
        row[:cached] = written[torch.randint(len(written), (cached,), generator=samples.generator)]
        row[cached : cached + len(pages)] = pages
    return table, garbage


def _garbage_cache(backend: AttentionBackend, samples: Samples, pages: int) -> Cache:
    spec: CacheSpec = backend.spec.cache
    dtype = getattr(torch, spec.dtype)
    tensors = {
        name: torch.full((pages, *shape), 9.0, device=samples.device).to(dtype)
        for name, shape in backend.page_shapes().items()
    }
    scales = {
        name: 0.5**i / 16 if dtype.itemsize == 1 else 1.0
        for i, (name, _, _) in enumerate(spec.tensors)
    }
    return Cache(tensors, scales)
