"""Two-way attention within packed sequences, and pooling."""

import torch
from torch import Tensor

from core_cpu.launch import as_heads, as_rows, contiguous, empty, launch

_MODES = ("cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens", "weightedmean")
"""In the order of `Pooling` in csrc/encoder.h."""


def encoder_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
    (tokens, heads, width), kv_heads = q.shape, k.shape[1]
    q, out = as_heads(q, q.shape), empty(q.shape)
    k, v = (as_heads(x, (tokens, kv_heads, width)) for x in (k, v))
    launch(
        "encoder_attention",
        *(out, q, q.stride(0), k, k.stride(0), v, v.stride(0)),
        *(contiguous(starts, torch.int32), len(starts) - 1, heads, kv_heads, width, float(scale)),
    )
    return out


def pool_tokens(
    hidden: Tensor, state: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor, mode: str
) -> Tensor:
    shape = (len(rows), state.shape[1])
    hidden, out = as_rows(hidden, shape[1]), empty(shape)
    requests = (contiguous(each, torch.int32) for each in (rows, starts, lengths))
    inputs = (hidden, hidden.stride(0), state, *requests)
    launch("pool_tokens", out, *inputs, *shape, _MODES.index(mode))
    return out
