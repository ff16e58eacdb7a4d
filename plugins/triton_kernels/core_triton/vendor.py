"""Ops that run on the vendor's libraries through torch: 16-bit matmuls and collectives."""

import torch
from torch import Tensor
from torch.nn import functional

from core.parallel import Group
from core.weights import Weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.data, bias)


def head_linear(x: Tensor, weight: Weight) -> Tensor:
    out = x.new_empty(len(x), weight.stack, weight.outputs)
    matrices = weight.data.view(weight.stack, weight.outputs, weight.inputs)
    torch.bmm(x.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out


def embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    return functional.embedding(ids, weight.data)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """`wait` makes the current stream wait for the collective. It does not block the host."""
    x = x.contiguous()
    if not x.is_meta:
        group.backend.allreduce([x]).wait()
    return x


def all_gather(x: Tensor, group: Group) -> Tensor:
    out = x.new_empty(group.size, *x.shape)
    if not x.is_meta:
        group.backend._allgather_base(out.flatten(0, 1), x.contiguous()).wait()
    return out
