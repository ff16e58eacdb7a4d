"""GGUF's quantised types as Core's packings. Only the order of bits changes, and no value.

Each function takes blocks [count, bytes] and returns the tensors of a `Weight`, with a row for each
block and `data` as one code in each byte.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL
from torch import Tensor

from core.weights import Packing

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class BlockType:
    """One quantised type: the packing that holds its values exactly, and how to get there."""

    packing: Packing
    unpack: Callable[[Tensor], Tensors]
    widened: bool = False
    """Whether the packing takes more bits than the type."""


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many values in its lowest bits, as many in the next, etc."""
    runs, mask = packed.unflatten(1, (-1, run)), (1 << bits) - 1
    return torch.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], dim=2).flatten(1)


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> Tensors:
    return {"data": blocks[:, 2:] ^ 0x80, "scales": _half(blocks[:, :2])}


def _q4_or_q5(blocks: Tensor, bits: int, offset: bool) -> Tensors:
    """A scale, perhaps an offset, perhaps 32 fifth bits, and then 32 nibbles."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    offsets = {"offsets": _half(blocks[:, 2:4])} if offset else {}
    return {"data": codes, "scales": _half(blocks[:, :2]), **offsets}


def _q2_k(blocks: Tensor) -> Tensors:
    scales, codes, outer, outer_minimum = blocks.split_with_sizes([16, 64, 2, 2], dim=1)
    return {
        "data": _fields(codes, 2, 32),
        "scales": (scales & 15).view(torch.int8),
        "offsets": (scales >> 4).view(torch.int8),
        "outer_scales": _half(outer),
        "outer_offsets": -_half(outer_minimum),
    }


def _q3_k(blocks: Tensor) -> Tensors:
    high, low, low_scales, high_scales, outer = blocks.split_with_sizes([32, 64, 8, 4, 2], dim=1)
    scales = _fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4
    return {
        "data": _fields(low, 2, 32) | _fields(high, 1, 32) << 2,
        "scales": scales.view(torch.int8) - 32,
        "outer_scales": _half(outer),
    }


def _q4_k_or_q5_k(blocks: Tensor, bits: int) -> Tensors:
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    # Eight scales and eight minima have six bits each. The last four of each keep their low bits
    # in `rest`, and their top two above the first four.
    scales, minima, rest = blocks[:, 4:16].chunk(3, dim=1)
    return {
        "data": codes,
        "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1).view(torch.int8),
        "offsets": torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], 1).view(torch.int8),
        "outer_scales": _half(blocks[:, :2]),
        "outer_offsets": -_half(blocks[:, 2:4]),
    }


def _q6_k(blocks: Tensor) -> Tensors:
    low, high, scales, outer = blocks.split_with_sizes([128, 64, 16, 2], dim=1)
    return {
        "data": _fields(low, 4, 64) | _fields(high, 2, 32) << 4,
        "scales": scales.view(torch.int8),
        "outer_scales": _half(outer),
    }


def _mxfp4(blocks: Tensor) -> Tensors:
    return {"data": _fields(blocks[:, 1:], 4, 16), "scales": blocks[:, :1]}


def _levels(nibbles: Tensor) -> Tensor:
    """The 4-bit I-quants choose among sixteen 8-bit integers."""
    codes = torch.tensor([level + 128 for level in IQ4_NL.kvalues], dtype=torch.uint8)
    return codes[_fields(nibbles, 4, 16).int()]


def _iq4_nl(blocks: Tensor) -> Tensors:
    return {"data": _levels(blocks[:, 2:]), "scales": _half(blocks[:, :2])}


def _iq4_xs(blocks: Tensor) -> Tensors:
    outer, high_scales, low_scales, nibbles = blocks.split_with_sizes([2, 2, 4, 128], dim=1)
    scales = _fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4
    return {
        "data": _levels(nibbles),
        "scales": scales.view(torch.int8) - 32,
        "outer_scales": _half(outer),
    }


def _one_level(element: str) -> Packing:
    offset = element.startswith("u")
    return Packing(element, "float16", (1, 32), offset="additive" if offset else None)


def _two_levels(element: str, group: int) -> Packing:
    offset = _one_level(element).offset
    return Packing(element, "int8", (1, group), offset=offset, outer="float16", outer_group=256)


BLOCK_TYPES = {
    Type.Q8_0: BlockType(_one_level("int8"), _q8_0),
    Type.Q4_0: BlockType(_one_level("int4"), partial(_q4_or_q5, bits=4, offset=False)),
    Type.Q5_0: BlockType(_one_level("int5"), partial(_q4_or_q5, bits=5, offset=False)),
    Type.Q4_1: BlockType(_one_level("uint4"), partial(_q4_or_q5, bits=4, offset=True)),
    Type.Q5_1: BlockType(_one_level("uint5"), partial(_q4_or_q5, bits=5, offset=True)),
    Type.Q2_K: BlockType(_two_levels("uint2", 16), _q2_k),
    Type.Q3_K: BlockType(_two_levels("int3", 16), _q3_k),
    Type.Q4_K: BlockType(_two_levels("uint4", 32), partial(_q4_k_or_q5_k, bits=4)),
    Type.Q5_K: BlockType(_two_levels("uint5", 32), partial(_q4_k_or_q5_k, bits=5)),
    Type.Q6_K: BlockType(_two_levels("int6", 16), _q6_k),
    Type.MXFP4: BlockType(Packing("e2m1", "e8m0", (1, 32)), _mxfp4),
    Type.IQ4_NL: BlockType(_one_level("int8"), _iq4_nl, widened=True),
    Type.IQ4_XS: BlockType(_two_levels("int8", 32), _iq4_xs, widened=True),
}
