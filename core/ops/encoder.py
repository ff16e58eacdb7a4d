"""The ops of embedding and scoring models, over sequences that are packed end to end."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.settings.pooling import PoolingMode


class EncoderAttentionSpec(Spec, frozen=True):
    """The spec of `encoder_attention`."""

    heads: int
    kv_heads: int
    head_dim: int


class PoolSpec(Spec, frozen=True):
    """The spec of `pool_tokens`."""

    width: int
    mode: PoolingMode


def _try_attention(attend: Any, spec: EncoderAttentionSpec, samples: Samples) -> Iterator[Tensor]:
    heads = [spec.heads, spec.kv_heads, spec.kv_heads]
    for lengths in ([1], [3, 290, 1, 64, 17], *([2] * count for count in samples.sizes)):
        q, k, v = samples.normal(sum(lengths), sum(heads), spec.head_dim).split(heads, dim=1)
        yield attend(q, k, v, samples.tensor([0, *accumulate(lengths)]), 2 * spec.head_dim**-0.5)


@op(EncoderAttentionSpec, _try_attention, tolerance=1e-4, heavy=True, capturable=False)
def encoder_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
    """Attention with no cache and no causal mask: a token sees the whole of its own sequence.

    q, k and v are [tokens, heads, head_dim], and sequence i is the tokens from `starts[i]` up to
    `starts[i + 1]`. Consecutive query heads share a KV head.
    """
    out, group = torch.empty(q.shape, dtype=q.dtype, device=q.device), q.shape[1] // k.shape[1]
    for start, end in pairwise(starts.tolist()):
        keys, values = (x[start:end].float().repeat_interleave(group, dim=1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys) * scale
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    return out


def _try_pool(pool: Any, spec: PoolSpec, samples: Samples) -> Iterator[Any]:
    state = samples.normal(5, spec.width, dtype="float32")
    # Each is a row, its tokens in the step, and its length. Rows 3 and 0 go on in the second step.
    for step in ([(3, 70, 70), (0, 1, 1), (4, 16, 16)], [(0, 33, 34), (4, 2, 2), (3, 1, 71)]):
        rows, counts, lengths = zip(*step, strict=True)
        hidden, starts = samples.normal(sum(counts), spec.width) - 1, [0, *accumulate(counts)]
        yield pool(hidden, state, *map(samples.tensor, (rows, starts, lengths)), spec.mode)


@op(PoolSpec, _try_pool, capturable=False)
def pool_tokens(
    hidden: Tensor, state: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor, mode: PoolingMode
) -> Tensor:
    """Reduce each request's hidden states so far to one fp32 vector: [requests, width].

    Request i has the tokens from `starts[i]` up to `starts[i + 1]`, which bring it to `lengths[i]`.
    `state[rows[i]]` carries its reduction from one chunk of a prompt to the next. A weighted mean
    gives the n-th token the weight n.
    """
    pooled = []
    spans = pairwise(starts.tolist())
    for row, (start, end), length in zip(rows.tolist(), spans, lengths.tolist(), strict=True):
        x, before = hidden[start:end].float(), length - (end - start)
        if mode == "weightedmean":
            x = x * torch.arange(before + 1, length + 1, device=x.device)[:, None]
        if before:
            x = torch.cat([state[row][None], x])
        if mode in ("cls", "lasttoken"):
            state[row] = x[0 if mode == "cls" else -1]
        else:
            state[row] = x.amax(0) if mode == "max" else x.sum(0)
        divisors = {
            "mean": length,
            "mean_sqrt_len_tokens": length**0.5,
            "weightedmean": length * (length + 1) / 2,
        }
        pooled.append(state[row] / divisors.get(mode, 1))
    return torch.stack(pooled)
