"""Shards a weight whose columns are sorted by group, as those of GPTQ's `desc_act` are.

A rank holds a range of the inputs, and those belong to every group, in unequal numbers. Each
group's columns are therefore padded with zeros to a whole number of smaller groups.
"""

import math

import torch

from core.weights.minifloat import pack_bits, unpack_bits
from core.weights.packing import Packing, Weight


def shard_group(group: int) -> int:
    """The size of a shard's groups."""
    return math.gcd(group, 16)


def shard_width(packing: Packing, inputs: int, held: int) -> int:
    """The most columns that a rank can need for `held` of the matrix's inputs, at worst."""
    group = packing.block[1]
    most = held + min(-(-inputs // group), held) * (shard_group(group) - 1)
    return -(-most // 32) * 32


def shard(weight: Weight, inputs: slice, packing: Packing, width: int) -> Weight:
    """The columns of `weight` that multiply those inputs, in `width` columns of `packing`."""
    assert weight.order is not None
    order, small = weight.order[0], packing.block[1]
    held = ((order >= inputs.start) & (order < inputs.stop)).nonzero()[:, 0]
    groups = held // weight.packing.block[1]
    counts = groups.bincount()
    padding = -counts % small
    places = torch.arange(len(held)) + (padding.cumsum(0) - padding)[groups]
    sources = torch.zeros(width // small, dtype=torch.int64)  # each new group's old one
    sources[places // small] = groups

    result = Weight.empty(packing, weight.outputs, width)
    new, old = result.tensors(), weight.tensors()
    for name in new.keys() & {"scales", "offsets"}:
        new[name].copy_(old[name][:, sources])
    codes = result.zero_codes().repeat_interleave(small, dim=1)
    codes[:, places] = unpack_bits(weight.data, packing.bits, weight.inputs)[:, held].byte()
    result.data.copy_(pack_bits(codes, packing.bits))
    new["order"].zero_()[0, places] = order[held] - inputs.start
    return result
