"""The `attention` op: causal attention in which a group of query heads shares each KV head."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.attention.backend import AttentionBackend, Cache, CacheSpec, HostSideBackend
from core.attention.blocks import best_blocks
from core.attention.trial import rotated, trial_steps
from core.ops import Op, Samples, Spec
from core.step.batch import Batch


class AttentionSpec(Spec, frozen=True):
    """The spec of `attention`. It counts only this rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cache: CacheSpec
    rotary_dim: int = 0
    interleaved: bool = False
    sinks: bool = False
    """Whether v is followed by an fp32 logit for each head, which joins only the denominator of
    the softmax. It is neither scaled nor capped."""
    soft_cap: float = 0
    """If not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)."""
    chunked: bool = False
    """Whether positions form chunks of `cache.window`, and a query sees only its own chunk."""
    shared_kv: bool = False
    """Whether some calls have None for k and v. Such a call writes nothing: an earlier one has
    cached the step's tokens."""
    block_size: int = 0
    """The positions in a block, for `top_blocks`."""
    top_blocks: int = 0
    """If not 0, a query sees only that many blocks of `block_size` positions. The input after v and
    any sinks lists them for each KV head, as `block_indexer` returns them."""
    two_way: bool = False
    """Whether a query also sees the later positions before its entry in `Batch.span_ends`, if the
    batch has those. A window still begins at the query's own position."""
    rope_positions: bool = False
    """Whether rope goes by `Batch.rope_positions`. Only a backend that `rotates` reads them."""
    write_only: bool = False
    """Whether some calls have None for q. Such a call caches k and v, and its result is empty."""

    @property
    def tolerance(self) -> float:
        return 2e-4 if self.soft_cap else 0  # the trial's scores are then large


def _random_blocks(spec: AttentionSpec, batch: Batch, samples: Samples) -> Tensor:
    blocks = batch.page_table.shape[1] * spec.cache.page_size // spec.block_size + 1
    scores = samples.normal(len(batch.slots), spec.kv_heads, blocks, dtype="float32")
    return best_blocks(scores, batch.positions // spec.block_size, spec.top_blocks)


def _image_spans(batch: Batch) -> Tensor:
    """`span_ends` for images of 45 tokens with a little text between, cut off by a chunk's end."""
    at, counts = batch.positions, batch.query_starts.diff()
    chunk_ends = batch.context_lens.repeat_interleave(counts, output_size=len(at))
    return (at // 50 * 50 + 45).minimum(chunk_ends) * (at % 50 < 45)


def _attention_steps(
    backend: AttentionBackend, spec: AttentionSpec, samples: Samples
) -> Iterator[tuple[Batch, Cache]]:
    """The usual steps, with what a model that takes images adds to them."""
    for batch, cache in trial_steps(backend, samples, spec.block_size * (spec.top_blocks + 3)):
        if spec.rope_positions:
            batch = replace(batch, rope_positions=batch.positions // 2)
        yield batch, cache
        if spec.two_way and len(batch.slots) > len(batch.rows):
            backend.prepare(batch := replace(batch, span_ends=_image_spans(batch)))
            yield batch, cache


def _try_attention(
    backend: AttentionBackend, spec: AttentionSpec, samples: Samples
) -> Iterator[Tensor]:
    heads = [spec.heads, spec.kv_heads, spec.kv_heads]
    sinks = [samples.normal(spec.heads, dtype="float32") + 4] if spec.sinks else []
    for step, (batch, cache) in enumerate(_attention_steps(backend, spec, samples)):
        extras = [*sinks, _random_blocks(spec, batch, samples)] if spec.top_blocks else sinks
        q, k, v = samples.normal(len(batch.slots), sum(heads), spec.head_dim).split(heads, dim=1)
        # Scores spread widely enough that a wrong scale or mask shows, and at times a missing cap.
        spread = max(2, spec.soft_cap / 3 if step % 2 == 0 else 0)
        q.mul_(spread / spec.scale / spec.head_dim**0.5)
        q, k, table = rotated(backend, samples, batch, q, k, spec.rotary_dim)
        other_q = -q  # taken now, since a backend may rotate q in place
        other_kv = (-k, -v) if spec.write_only else ()
        yield backend(batch, cache, q, k, v, *extras, *table)
        if spec.shared_kv:
            yield backend(batch, cache, other_q, None, None, *extras, *table)
        if spec.write_only:  # later steps read these in place of k and v
            backend(batch, cache, None, *other_kv, *extras, *table)


class ReferenceAttention(HostSideBackend):
    """Causal attention of q [tokens, heads, head_dim] over k and v [tokens, kv_heads, head_dim].
    The result has q's shape.

    The step's own keys and values are read back from the cache, rounded as older ones are.
    """

    spec: AttentionSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, k, v, *sinks = inputs
        selected = sinks.pop() if self.spec.top_blocks else None
        if k is not None:
            cache.write("k", batch.slots, k)
            cache.write("v", batch.slots, v)
        if q is None:
            return k.new_empty(0)

        window, size = self.spec.cache.window, self.spec.cache.page_size
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        for pages, length, spans in self.requests(self.spec.heads):
            if not spans:
                continue
            first_query = length - (spans[-1].stop - spans[0].start)
            start = max(0, first_query + 1 - window) // size * size if window else 0
            keys, values = (cache.read(x, pages[start // size :], length - start) for x in "kv")
            key_positions = torch.arange(start, length, device=q.device)
            for span in spans:
                visible = self._visible(batch.positions[span, None], key_positions)
                if self.spec.two_way and batch.span_ends is not None:
                    later = key_positions > batch.positions[span, None]
                    visible = visible | (later & (key_positions < batch.span_ends[span, None]))
                if selected is not None:
                    visible = visible & self._listed(selected[span], key_positions)
                out[span] = self._attend(q[span].float(), keys, values, visible, *sinks)
        return out

    def _visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the mask for those positions of queries and keys."""
        window, causal = self.spec.cache.window, keys <= queries
        if not window:
            return causal
        if self.spec.chunked:
            return causal & (keys // window == queries // window)
        return causal & (keys > queries - window)

    def _listed(self, selected: Tensor, keys: Tensor) -> Tensor:
        """Return the mask [kv_heads, 1, queries, keys] of the positions in the selected blocks."""
        blocks = keys // self.spec.block_size
        return (selected[..., None] == blocks).any(2).transpose(0, 1)[:, None]

    def _attend(
        self, q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        spec = self.spec
        groups = q.unflatten(1, (spec.kv_heads, -1)) * spec.scale
        scores = torch.einsum("qhgd,khd->hgqk", groups, keys)
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            column = sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
            scores = torch.cat([scores, column], dim=-1)
        weights = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)


attention = Op(
    "attention",
    ReferenceAttention,
    AttentionSpec,
    _try_attention,
    path="core.attention:attention",
    heavy=True,
    stateful=True,
    capturable=False,
)
