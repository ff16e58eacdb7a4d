"""Norms, rotary embeddings and activations. They compute in fp32, whatever the dtype."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from core.ops.op import Samples, Spec, op

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
}


class Swiglu(Struct, frozen=True):
    """A clamped SwiGLU: g * sigmoid(alpha * g) * (u + offset), where g is the gate, capped at
    `limit`, and u is the up projection, clamped to within `limit` of zero."""

    limit: float
    alpha: float = 1.0
    offset: float = 0.0

    def __str__(self) -> str:
        return f"{self.limit:g},{self.alpha:g},{self.offset:g}"


class NormSpec(Spec, frozen=True):
    """The spec of `rms_norm` and `layer_norm`."""

    width: int
    bias: bool = False
    heads: int = 0
    """If not 0, weights are [heads, width]: each head has its own."""
    fp32_weight: bool = False
    """Whether the weight is fp32 although the activations are not."""


class RopeSpec(Spec, frozen=True):
    """The spec of `rope`."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    interleaved: bool


class ActivationSpec(Spec, frozen=True):
    """The spec of `activation`. `width` is that of the result."""

    kind: str
    width: int
    gated: bool
    swiglu: Swiglu | None = None
    """If set, it replaces the gated "silu", and is passed as the keyword `swiglu`."""


def _try_norm(norm: Any, spec: NormSpec, samples: Samples) -> Iterator[Any]:
    shape = (spec.heads, spec.width) if spec.heads else (spec.width,)
    weight = samples.normal(*shape, dtype="float32" if spec.fp32_weight else None)
    bias = samples.normal(*shape) if spec.bias else None
    for tokens in samples.token_counts(1, 37):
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
    """Like `rms_norm`, but it subtracts the mean first."""
    total = x if residual is None else x + residual
    out = functional.layer_norm(total.float(), weight.shape[-1:], eps=eps) * weight
    return (out if bias is None else out + bias).to(x.dtype), total


def _try_rope(rope: Any, spec: RopeSpec, samples: Samples) -> Iterator[Any]:
    table = samples.normal(2000, spec.rotary_dim, dtype="float32")
    for tokens in samples.token_counts(1, 37):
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
        rotary = x[..., :width].float()
        a, b = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
        return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., width:]], dim=-1)

    return rotate(q), rotate(k)


def _try_activation(activation: Any, spec: ActivationSpec, samples: Samples) -> Iterator[Tensor]:
    options = {"swiglu": spec.swiglu} if spec.swiglu else {}
    for tokens in samples.token_counts(1, 37):
        std = 60 if tokens == 1 else 1.5  # 60 overflows a careless exponential, and passes a limit
        x = samples.normal(tokens, spec.width * (2 if spec.gated else 1), std=std)
        yield activation(x, spec.kind, spec.gated, **options)


@op(ActivationSpec, _try_activation)
def activation(x: Tensor, kind: str, gated: bool, swiglu: Swiglu | None = None) -> Tensor:
    """Apply the function `kind`. If `gated`, apply it to the first half of the last dimension, and
    multiply by the second half."""
    if not gated:
        return ACTIVATIONS[kind](x.float()).to(x.dtype)
    gate, up = x.float().chunk(2, dim=-1)
    if swiglu:
        gate, up = gate.clamp(max=swiglu.limit), up.clamp(-swiglu.limit, swiglu.limit)
        return (gate * (swiglu.alpha * gate).sigmoid() * (up + swiglu.offset)).to(x.dtype)
    return (ACTIVATIONS[kind](gate) * up).to(x.dtype)
