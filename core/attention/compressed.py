"""The `compressed_attention` op: one softmax over a window, compressed entries and a sink.

One cached vector is both the key and the value of every head. The window and the entries belong to
different cache groups, so this op reads two page tables.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.attention.backend import AttentionBackend, Cache, CacheSpec, HostSideBackend
from core.attention.trial import trial_steps
from core.ops import Op, Samples, Spec
from core.ops.norm_rope import rotate_last
from core.step.batch import Batch
from core.step.cache_group import CacheGroup

_TRIAL_ENTRIES = 300  # enough that a kernel takes them in several parts


class CompressedSpec(Spec, frozen=True):
    """The spec of `compressed_attention`. It counts only this rank's heads."""

    heads: int
    head_dim: int
    rotary_dim: int
    scale: float
    cache: CacheSpec
    """The window's cache."""
    entries: CacheSpec | None = None
    """The compressed cache, if there is one. It has the default layout and the window's scale."""
    top_k: int = 0
    """If not 0, a token sees only the entries that an indexer chose."""

    @property
    def entry_group(self) -> CacheGroup:
        assert self.entries
        return CacheGroup("compressed", ratio=self.entries.ratio)

    def entry_batch(self, batch: Batch) -> Batch:
        """Return the compressed group's view of the step, given the window's."""
        return batch.groups[self.entry_group]


def sample_entries(
    spec: CompressedSpec, samples: Samples, batch: Batch, scale: float
) -> tuple[Tensor, Tensor]:
    """Return a shuffled page table as long as the window's, and its pages. They are full of
    entries, as if every request had begun with a prefix hit."""
    assert spec.entries
    size, (rows, columns) = spec.entries.page_size, batch.page_table.shape
    columns = columns * spec.cache.page_size // (spec.entries.ratio * size) + 1
    order = torch.randperm(rows * columns, generator=samples.generator) + 1
    pages = samples.normal(len(order) + 1, size, 1, spec.head_dim, dtype="float32") / scale
    table = order.view(rows, columns).to(batch.page_table)
    return table, pages.to(getattr(torch, spec.entries.dtype))


def with_entries(spec: CompressedSpec, batch: Batch, table: Tensor) -> Batch:
    """Return the window's batch, with the compressed group's for that page table."""
    assert spec.entries
    ratio, size = spec.entries.ratio, spec.entries.page_size
    entry = batch.positions // ratio
    page = table[batch.rows.repeat_interleave(batch.query_starts.diff()), entry // size]
    slots = (page * size + entry % size) * ((batch.positions + 1) % ratio == 0)
    own = replace(batch, slots=slots, context_lens=batch.context_lens // ratio, page_table=table)
    return replace(batch, groups={spec.entry_group: own})


def sample_selection(spec: CompressedSpec, batch: Batch) -> Tensor:
    """Select the oldest entries and the newest, among which are the step's own."""
    assert spec.entries
    seen = (batch.positions[:, None] + 1) // spec.entries.ratio
    place = torch.arange(spec.top_k).to(seen)
    selected = place + (seen - spec.top_k).clamp(min=0) * (place >= spec.top_k // 2)
    return selected.where(selected < seen, -1)


def _try_compressed(
    backend: AttentionBackend, spec: CompressedSpec, samples: Samples
) -> Iterator[Tensor]:
    period = samples.normal(251, spec.rotary_dim, dtype="float32")
    sinks, pages = samples.normal(spec.heads, dtype="float32") + 4, None
    spread = 2 / spec.scale / spec.head_dim**0.5  # so that a wrong scale or mask shows
    beyond = spec.entries.ratio * (spec.top_k * 9 // 8 or _TRIAL_ENTRIES) if spec.entries else 0
    for batch, cache in trial_steps(backend, samples, beyond):
        tokens, new = len(batch.slots), None
        if spec.entries:
            if pages is None:
                page_table, pages = sample_entries(spec, samples, batch, cache.scales["kv"])
            backend.prepare(batch := with_entries(spec, batch, page_table))
            new = samples.normal(tokens, spec.head_dim)
        q = samples.normal(tokens, spec.heads, spec.head_dim, std=spread)
        kv = samples.normal(tokens, spec.head_dim)
        table = period.repeat(int(batch.positions.max()) // len(period) + 1, 1)
        selected = sample_selection(spec, batch) if spec.top_k else None
        yield backend(batch, cache, q, kv, sinks, table, pages, new, selected)


class ReferenceCompressedAttention(HostSideBackend):
    """Attention of q [tokens, heads, head_dim] over the window and the complete entries.

    After q come the new vectors [tokens, head_dim], an fp32 sink for each head, and the rope table.
    The last three inputs may be None: the compressed cache's pages; a new entry for each token,
    which counts only if the token completes one; and what the `indexer` selected.

    Values carry their keys' rope, so the end of each result is rotated back by its own position.
    """

    spec: CompressedSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, kv, sinks, table, entry_pages, new_entries, selected = inputs
        spec, window, size = self.spec, self.spec.cache.window or 0, self.spec.cache.page_size
        cache.write("kv", batch.slots, kv[:, None])
        if spec.entries:
            own, entries = spec.entry_batch(batch), Cache({"kv": entry_pages}, cache.scales)
            entries.write("kv", own.slots, new_entries[:, None])

        out = torch.empty(q.shape, device=q.device)
        for request, (pages, length, spans) in enumerate(self.requests(spec.heads)):
            if not spans:
                continue
            start = max(0, length - (spans[-1].stop - spans[0].start) + 1 - window) // size * size
            keys = cache.read("kv", pages[start // size :], length - start)[:, 0]
            if spec.entries:
                count = length // spec.entries.ratio
                older = entries.read("kv", own.page_table[batch.rows[request]], count)[:, 0]
                keys = torch.cat([keys, older])
            for span in spans:
                positions = batch.positions[span, None]
                age = positions - torch.arange(start, length, device=q.device)
                visible = (age >= 0) & (age < window)
                if spec.entries:
                    listed = None if selected is None else selected[span]
                    seen = _seen_entries((positions + 1) // spec.entries.ratio, count, listed)
                    visible = torch.cat([visible, seen], dim=1)
                scores = (q[span].float() @ keys.T * spec.scale).where(visible[:, None], -torch.inf)
                scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], dim=2)
                out[span] = scores.softmax(-1)[..., :-1] @ keys
        return rotate_last(out, batch.positions, table, inverse=True).to(q.dtype)


def _seen_entries(complete: Tensor, count: int, selected: Tensor | None) -> Tensor:
    """The mask [tokens, count] of the entries that are selected, or else of the complete ones."""
    if selected is None:
        return torch.arange(count, device=complete.device) < complete
    listed = complete.new_zeros(len(complete), count + 1, dtype=torch.bool)
    return listed.scatter_(1, selected.long() % (count + 1), True)[:, :-1]  # -1 lands in the last


compressed_attention = Op(
    "compressed_attention",
    ReferenceCompressedAttention,
    CompressedSpec,
    _try_compressed,
    path="core.attention:compressed_attention",
    tolerance=3e-5,
    heavy=True,
    stateful=True,
    capturable=False,
)
