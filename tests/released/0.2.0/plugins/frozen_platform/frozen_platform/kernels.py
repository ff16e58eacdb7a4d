"""The two ops where a step's time goes, in PyTorch. Call the device's own code from here."""

from itertools import pairwise

import torch
from core.attention import AttentionBackend, AttentionSpec, Batch, Cache
from core.weights import Weight
from torch import Tensor


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """As `core.ops.linear`. A weight may be stored in another dtype than x."""
    return torch.nn.functional.linear(x, weight.data.to(x.dtype), bias)


class PagedAttention(AttentionBackend):
    """A backend for `core.attention.attention`. Override `page_shapes` for another layout."""

    spec: AttentionSpec

    def prepare(self, batch: Batch) -> None:
        """Once a step, for all the layers."""
        pages = (batch.page_table[row] for row in batch.rows.tolist())
        spans = (slice(*ends) for ends in pairwise(batch.query_starts.tolist()))
        self.requests = list(zip(pages, batch.context_lens.tolist(), spans, strict=True))

    def __call__(self, batch: Batch, cache: Cache, *inputs: Tensor) -> Tensor:
        q, k, v = inputs  # [tokens, heads, head_dim], with fewer heads in k and v
        cache.write("k", batch.slots, k)
        cache.write("v", batch.slots, v)

        out = q.new_empty(q.shape)
        for pages, length, span in self.requests:
            keys, values = (cache.read(name, pages, length) for name in "kv")
            queries = q[span].float().unflatten(1, (self.spec.kv_heads, -1))
            scores = torch.einsum("tkgd,skd->kgts", queries, keys) * self.spec.scale
            age = batch.positions[span, None] - torch.arange(length, device=q.device)
            unseen = (age < 0) | (age >= (self.spec.cache.window or length))
            weights = scores.masked_fill(unseen, -torch.inf).softmax(-1)
            out[span] = torch.einsum("kgts,skd->tkgd", weights, values).flatten(1, 2)
        return out
