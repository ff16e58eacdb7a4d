"""The `attention` op: causal attention in which a group of query heads shares each KV head."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from core.attention.backend import AttentionBackend, Cache, CacheSpec, HostSideBackend
from core.attention.trial import rotated, trial_steps
from core.ops import Op, Samples, Spec
from core.step.batch import Batch


class AttentionSpec(Spec, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cache: CacheSpec
    rotary_dim: int = 0
    interleaved: bool = False


def _try_attention(
    backend: AttentionBackend, spec: AttentionSpec, samples: Samples
) -> Iterator[Tensor]:
    heads = [spec.heads, spec.kv_heads, spec.kv_heads]
    for batch, cache in trial_steps(backend, samples):
        q, k, v = samples.normal(len(batch.slots), sum(heads), spec.head_dim).split(heads, dim=1)
        # Scores of a fixed spread, wide enough that a wrong scale or mask shows.
        q.mul_(2 / spec.scale / spec.head_dim**0.5)
        q, k, more = rotated(backend, samples, batch, q, k, spec.rotary_dim)
        yield backend(batch, cache, q, k, v, *more)


def _heads_first(x: Tensor) -> Tensor:
    return x.float().transpose(0, 1)[None]


class ReferenceAttention(HostSideBackend):
    """Takes q [tokens, heads, head_dim], k and v [tokens, kv_heads, head_dim]; returns q's shape.

    The step's own keys and values are read back from the cache, rounded as older ones are.
    """

    spec: AttentionSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Tensor) -> Tensor:
        q, k, v = inputs
        cache.write("k", batch.slots, k)
        cache.write("v", batch.slots, v)

        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        for pages, length, spans in self.requests(self.spec.heads):
            keys, values = (_heads_first(cache.read(name, pages, length)) for name in "kv")
            for span in spans:
                age = batch.positions[span, None] - torch.arange(length, device=q.device)
                out[span] = scaled_dot_product_attention(
                    _heads_first(q[span]),
                    keys,
                    values,
                    attn_mask=(age >= 0) & (age < (self.spec.cache.window or length)),
                    scale=self.spec.scale,
                    enable_gqa=True,
                )[0].transpose(0, 1)
        return out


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
