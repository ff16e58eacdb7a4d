"""One op that norms and rotates all the queries and keys of a layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.ops.rowwise import rope


class Heads(Struct, frozen=True):
    """The shape of one input of `norm_rope`, and what is done to it."""

    count: int
    width: int
    normed: bool = True
    weighted: bool = False
    """Whether the norm has a weight [width]."""
    ratio: int = 1
    """A token's position is rounded down to a multiple of this."""

    def __repr__(self) -> str:
        norm = "w" if self.weighted else "n" if self.normed else ""
        return f"{self.count}x{self.width}{norm}" + (f"/{self.ratio}" if self.ratio > 1 else "")


class NormRopeSpec(Spec, frozen=True):
    """The spec of `norm_rope`."""

    tensors: tuple[Heads, ...]
    rotary_dim: int
    eps: float


def rotate_last(x: Tensor, positions: Tensor, table: Tensor, inverse: bool = False) -> Tensor:
    """Rotate the adjacent pairs at the end of each head of x [tokens, heads, width], or rotate them
    back. The table is the `rope` op's."""
    angles = table[positions]
    if inverse:
        angles[:, table.shape[1] // 2 :] *= -1
    plain, last = x.split([x.shape[2] - table.shape[1], table.shape[1]], dim=2)
    each = torch.arange(len(x), device=x.device)
    return torch.cat([plain, rope(last, last[:, :0], each, angles, True)[0]], dim=2)


def _try_norm_rope(norm_rope: Any, spec: NormRopeSpec, samples: Samples) -> Iterator[Any]:
    table = samples.normal(2000, spec.rotary_dim, dtype="float32")
    weights = [samples.normal(each.width) if each.weighted else None for each in spec.tensors]
    widths = [each.count * each.width for each in spec.tensors]
    for tokens in samples.token_counts(1, 37):
        std = 1 if tokens > 1 else max(spec.eps**0.5, 1e-3)  # small, so that eps matters
        inputs = samples.normal(tokens, sum(widths), std=std).split(widths, dim=1)
        yield tuple(norm_rope(inputs, weights, samples.integers(len(table), tokens), table, spec))


@op(NormRopeSpec, _try_norm_rope)
def norm_rope(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    positions: Tensor,
    table: Tensor,
    spec: NormRopeSpec,
) -> list[Tensor]:
    """RMS-norm each head of each input [tokens, heads * width], and rotate the adjacent pairs of
    its last `rotary_dim` values. Returns each as [tokens, heads, width]."""
    outputs = []
    for x, weight, heads in zip(inputs, weights, spec.tensors, strict=True):
        wide = x.unflatten(1, (heads.count, heads.width)).float()
        if heads.normed:
            wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + spec.eps)
        if weight is not None:
            wide = wide * weight
        outputs.append(rotate_last(wide, positions - positions % heads.ratio, table).to(x.dtype))
    return outputs
