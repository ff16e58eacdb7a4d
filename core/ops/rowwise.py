"""Norms, rotary embeddings and activations. They compute in fp32, whatever the dtype."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from core.ops.op import Samples, Spec, op

_TOKENS = (1, 37)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class NormSpec(Spec, frozen=True):
    width: int
    bias: bool = False
    heads: int = 0
    """If not 0, weights are [heads, width]: each head has its own."""


class RopeSpec(Spec, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    interleaved: bool


class ActivationSpec(Spec, frozen=True):
    kind: str
    width: int
    gated: bool


def _try_norm(norm: Any, spec: NormSpec, samples: Samples) -> Iterator[Any]:
    shape = (spec.heads, spec.width) if spec.heads else (spec.width,)
    weight, bias = samples.normal(*shape), samples.normal(*shape) if spec.bias else None
    for tokens in _TOKENS:
        x = samples.normal(tokens, *shape, std=0.1) + 0.05  # small, so that eps matters
        yield norm(x, None, weight, bias, 1e-3)
        yield norm(x, samples.normal(tokens, *shape, std=30), weight, bias, 1e-5)
    some_heads = samples.normal(3, (spec.heads or 2) + 1, spec.width)[:, 1:]
    yield norm(some_heads, None, weight, bias, 1e-5)


@op(NormSpec, _try_norm)
def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Add the residual and normalise the last dimension. Returns the result, and the sum."""
    total = x if residual is None else x + residual
    wide = total.float()
    out = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight
    return (out if bias is None else out + bias).to(x.dtype), total


@op(NormSpec, _try_norm)
def layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """As `rms_norm`, but about the mean."""
    total = x if residual is None else x + residual
    out = functional.layer_norm(total.float(), weight.shape[-1:], eps=eps) * weight
    return (out if bias is None else out + bias).to(x.dtype), total


def _try_rope(rope: Any, spec: RopeSpec, samples: Samples) -> Iterator[Any]:
    table = samples.normal(2000, spec.rotary_dim, dtype="float32")
    for tokens in _TOKENS:
        fused = samples.normal(tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim)
        q, k, _ = fused.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        yield rope(q, k, samples.integers(len(table), tokens), table, spec.interleaved)


@op(RopeSpec, _try_rope)
def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rotary_dim` values of each head of q and k [tokens, heads, head_dim].

    The fp32 table [positions, rotary_dim] holds cosines, then sines. A pair is two neighbours if
    `interleaved`, else one value from each half.
    """
    width = table.shape[1]
    cos, sin = table[positions].unsqueeze(1).chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        turning = x[..., :width].float()
        a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=-1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
        return torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], dim=-1)

    return rotate(q), rotate(k)


def _try_activation(activation: Any, spec: ActivationSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens, std in zip(_TOKENS, (60, 1.5), strict=True):
        x = samples.normal(tokens, spec.width * (2 if spec.gated else 1), std=std)
        yield activation(x, spec.kind, spec.gated)


@op(ActivationSpec, _try_activation)
def activation(x: Tensor, kind: str, gated: bool) -> Tensor:
    """If `gated`, the activated first half of the last dimension multiplies the second."""
    if not gated:
        return ACTIVATIONS[kind](x.float()).to(x.dtype)
    gate, up = x.float().chunk(2, dim=-1)
    return (ACTIVATIONS[kind](gate) * up).to(x.dtype)
