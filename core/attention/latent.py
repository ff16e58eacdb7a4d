"""Multi-head latent attention, and the indexer that makes it sparse.

All heads share one cached latent and one rope key per token. Attention is in absorbed form: the
layer folds the key expansion into the queries and applies the value expansion to the result, so
cached context is never expanded. A backend that `absorbs` does both itself, and may instead expand
the context of a prefill, which takes less arithmetic.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core.attention.backend import AttentionBackend, Cache, CacheSpec, HostSideBackend
from core.attention.trial import rotated, trial_steps
from core.ops import Op, Samples, Spec
from core.step.batch import Batch

_SPARSE_TOP_K = 2048  # as in the published models; a `LatentSpec` does not give it


class LatentSpec(Spec, frozen=True):
    """The spec of `mla`. A `sparse` layer attends only to the positions that an indexer chose."""

    heads: int
    latent_dim: int
    rope_dim: int
    scale: float
    sparse: bool
    cache: CacheSpec
    interleaved: bool = False
    key_dim: int = 0
    """The width of a head's expanded key without its rope part, for a backend that `absorbs`."""
    value_dim: int = 0
    """The width of a head's expanded value, for a backend that `absorbs`."""


class IndexSpec(Spec, frozen=True):
    """The spec of `indexer`. With a compressed cache, it ranks entries in place of tokens."""

    heads: int
    head_dim: int
    top_k: int
    cache: CacheSpec


def _ascending(chosen: Tensor, count: int) -> Tensor:
    """The positions where each row of `chosen` is true, and then -1, as int32 [rows, count]."""
    at = torch.arange(chosen.shape[1], device=chosen.device)
    padded = torch.nn.functional.pad(at.where(chosen, 2**31 - 1), (0, count), value=2**31 - 1)
    ordered = padded.sort().values[:, :count]
    return ordered.where(ordered < len(at), -1).int()


def sample_expansion(spec: LatentSpec, samples: Samples) -> Tensor | None:
    shape = (spec.heads, spec.key_dim + spec.value_dim, spec.latent_dim)
    return samples.normal(*shape, std=spec.latent_dim**-0.5) if spec.key_dim else None


def run_with_expansion(
    backend: AttentionBackend, expansion: Tensor | None, batch: Batch, cache: Cache, *inputs: Any
) -> Tensor:
    """Call a backend as the layer does, with queries that are not yet absorbed."""
    if expansion is None:
        return backend(batch, cache, *inputs)
    if backend.absorbs:
        return backend(batch, cache, *inputs[:5], expansion, *inputs[5:])
    keys, values = expansion.tensor_split([backend.spec.key_dim], 1)
    mixed = backend(batch, cache, torch.einsum("thk,hkl->thl", inputs[0], keys), *inputs[1:])
    return torch.einsum("thl,hvl->thv", mixed, values)


def _try_mla(backend: AttentionBackend, spec: LatentSpec, samples: Samples) -> Iterator[Tensor]:
    widths = [spec.latent_dim, spec.rope_dim]
    q_widths = [spec.key_dim or spec.latent_dim, spec.rope_dim]
    run = partial(run_with_expansion, backend, sample_expansion(spec, samples))
    beyond = _SPARSE_TOP_K * 8 // 7 if spec.sparse else 0
    for batch, cache in trial_steps(backend, samples, beyond):
        tokens, selected = len(batch.slots), None
        std = 2 / spec.scale / sum(q_widths) ** 0.5
        q = samples.normal(tokens, spec.heads, sum(q_widths), std=std)
        if spec.sparse:
            # Only the short steps take a full top-k, which is slow for many tokens.
            count, skipped = (_SPARSE_TOP_K, 8) if tokens <= 8 else (300, 2)
            age = batch.positions[:, None] - torch.arange(beyond + 128, device=samples.device)
            selected = _ascending((age >= 0) & (age % skipped != 1), count)
        q, q_rope = q.split(q_widths, -1)
        latents, keys = samples.normal(tokens, sum(widths)).split(widths, -1)
        q_rope, keys, table = rotated(backend, samples, batch, q_rope, keys[:, None], spec.rope_dim)
        yield run(batch, cache, q, q_rope, latents, keys[:, 0], selected, *table)


class ReferenceLatentAttention(HostSideBackend):
    """Attention over cached latents, in absorbed form.

    Takes absorbed queries [tokens, heads, latent_dim], their rope parts [tokens, heads,
    rope_dim], the new latents and rope keys [tokens, each], and the indexer's positions or None.

    Returns each head's mixture of latents, [tokens, heads, latent_dim].
    """

    spec: LatentSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q_latent, q_rope, new_latents, new_keys, selected = inputs
        cache.write("latent", batch.slots, new_latents[:, None])
        cache.write("rope", batch.slots, new_keys[:, None])
        out = torch.empty(q_latent.shape, dtype=q_latent.dtype, device=q_latent.device)
        for pages, length, spans in self.requests(self.spec.heads):
            latents, keys = (cache.read(name, pages, length)[:, 0] for name in ("latent", "rope"))
            for span in spans:
                scores = q_latent[span].float() @ latents.T + q_rope[span].float() @ keys.T
                visible = torch.arange(length, device=out.device) <= batch.positions[span, None]
                if selected is not None:  # -1 lands in a spare column
                    listed = visible.new_zeros(len(visible), length + 1)
                    visible = listed.scatter_(1, selected[span].long() % (length + 1), True)[:, :-1]
                scores = (scores * self.spec.scale).masked_fill(~visible[:, None], -torch.inf)
                out[span] = scores.softmax(-1) @ latents
        return out


def _try_index(backend: AttentionBackend, spec: IndexSpec, samples: Samples) -> Iterator[Tensor]:
    def integers(*shape: int) -> Tensor:  # so that every score is exact, and ties are real ties
        return samples.normal(*shape).round()

    ratio = spec.cache.ratio
    steps = trial_steps(backend, samples, spec.top_k * ratio * 9 // 8)
    for step, (batch, cache) in enumerate(steps):
        short = max(1, 100 // ratio)  # for the first step's prompts
        top_k = spec.top_k if step else min(spec.top_k, short)
        tokens = len(batch.slots)
        inputs = integers(tokens, spec.heads, spec.head_dim), integers(tokens, spec.head_dim)
        yield backend(batch, cache, *inputs, integers(tokens, spec.heads), top_k)


class ReferenceIndexer(HostSideBackend):
    """The indexer, which chooses the positions that each token attends to.

    Takes queries [tokens, heads, head_dim], new keys [tokens, head_dim], weights [tokens, heads]
    and top_k. A position scores the weighted sum over heads of ReLU(query . key).

    Returns each token's top_k positions in ascending order, padded with -1. Ties go to the earlier.
    In a compressed cache these number its entries, of which a token sees those that are complete.
    """

    spec: IndexSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, new_keys, weights, top_k = inputs
        cache.write("key", batch.slots, new_keys[:, None])
        out = []
        for pages, length, spans in self.requests(self.spec.heads):
            keys = cache.read("key", pages, length)[:, 0]
            for span in spans:
                scores = ((q[span].float() @ keys.T).relu() * weights[span, :, None].float()).sum(1)
                seen = (batch.positions[span, None] + 1) // self.spec.cache.ratio
                visible = torch.arange(length, device=q.device) < seen
                order = scores.where(visible, -torch.inf).argsort(descending=True, stable=True)
                best = torch.zeros_like(visible).scatter_(1, order[:, :top_k], True)
                out.append(_ascending(best & visible, top_k))
        return torch.cat(out)


mla = Op(
    "mla",
    ReferenceLatentAttention,
    LatentSpec,
    _try_mla,
    path="core.attention:mla",
    tolerance=3e-5,
    heavy=True,
    stateful=True,
    capturable=False,
)
indexer = Op(
    "indexer",
    ReferenceIndexer,
    IndexSpec,
    _try_index,
    path="core.attention:indexer",
    heavy=True,
    stateful=True,
    capturable=False,
)
