"""The indexer of block-sparse attention, which picks whole blocks of tokens for each KV head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.attention.backend import AttentionBackend, Cache, CacheSpec, HostSideBackend
from core.attention.trial import trial_steps
from core.ops import Op, Samples, Spec
from core.step.batch import Batch


class BlockIndexSpec(Spec, frozen=True):
    """The spec of `block_indexer`. It has one head for each of this rank's KV heads."""

    heads: int
    head_dim: int
    block_size: int
    top_blocks: int
    local_blocks: int
    """How many of the latest blocks, a query's own included, are always among its `top_blocks`."""
    cache: CacheSpec


def best_blocks(scores: Tensor, own_blocks: Tensor, count: int) -> Tensor:
    """Return each row's `count` best blocks up to its token's own, ascending and then -1.

    `scores` is [tokens, heads, blocks], and ties go to the earlier block.
    """
    scores = pad(scores, (0, count))
    past_end, own = scores.shape[-1], own_blocks[:, None, None]
    scores = scores.masked_fill(torch.arange(past_end, device=scores.device) > own, -torch.inf)
    best = scores.argsort(descending=True, stable=True)[..., :count]
    ordered = best.where(best <= own, past_end).sort().values
    return ordered.where(ordered < past_end, -1).int()


def _try_block_index(
    backend: AttentionBackend, spec: BlockIndexSpec, samples: Samples
) -> Iterator[Tensor]:
    for batch, cache in trial_steps(backend, samples, spec.block_size * (spec.top_blocks + 3)):
        # Integers, so that every score is exact, and ties are real ties.
        both = samples.normal(len(batch.slots), spec.heads + 1, spec.head_dim).round()
        yield backend(batch, cache, both[:, :-1], both[:, -1])


class ReferenceBlockIndexer(HostSideBackend):
    """The indexer, which chooses the blocks of positions that each token attends to.

    Takes queries [tokens, heads, head_dim] and new keys [tokens, head_dim]. For each head, a block
    scores the largest query . key among its visible positions.

    Returns int32 [tokens, heads, top_blocks], as `best_blocks` does.
    """

    spec: BlockIndexSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        (q, new_keys), spec, size = inputs, self.spec, self.spec.block_size
        cache.write("key", batch.slots, new_keys[:, None])
        out = []
        for pages, length, spans in self.requests(spec.heads):
            keys = pad(cache.read("key", pages, length)[:, 0], (0, 0, 0, -length % size))
            at = torch.arange(len(keys), device=q.device)
            for span in spans:
                positions = batch.positions[span, None, None]
                scores = (q[span].float() @ keys.T).masked_fill(at > positions, -torch.inf)
                scores = scores.masked_fill(
                    at // size > positions // size - spec.local_blocks, torch.inf
                )
                pooled = scores.unflatten(-1, (-1, size)).amax(-1)
                out.append(best_blocks(pooled, batch.positions[span] // size, spec.top_blocks))
        return torch.cat(out)


block_indexer = Op(
    "block_indexer",
    ReferenceBlockIndexer,
    BlockIndexSpec,
    _try_block_index,
    path="core.attention:block_indexer",
    heavy=True,
    stateful=True,
    capturable=False,
)
