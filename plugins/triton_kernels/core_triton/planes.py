"""Repacks weights of odd widths into bit planes, which load in whole 128-bit words.

A six-bit code becomes its low four bits in one plane and its high two in another. Each row holds
its planes side by side, widest first.
"""

from dataclasses import replace

import torch

from core.weights import Weight, pack_bits, unpack_bits

_ROW_MULTIPLE = 128  # so many codes fill 16 bytes of a one-bit plane
_CODES_AT_ONCE = 1 << 24


def padded_inputs(inputs: int, bits: int) -> int:
    """The number of codes in a row, with its padding."""
    unit = 8 // bits if bits in (2, 4, 8) else _ROW_MULTIPLE
    return -(-inputs // unit) * unit


def repack(weight: Weight) -> Weight:
    bits = weight.packing.bits
    if not weight.packing.scale or bits in (2, 4, 8):
        return weight
    padded = padded_inputs(weight.inputs, bits)
    data = weight.data.new_empty(len(weight.data), padded * bits // 8)
    rows = len(data) if data.is_meta else max(1, _CODES_AT_ONCE // padded)
    for new, old in zip(data.split(rows), weight.data.split(rows), strict=True):
        codes = unpack_bits(old, bits, weight.inputs)
        codes, planes = torch.nn.functional.pad(codes, (0, padded - weight.inputs)), []
        for width in (8, 4, 2, 1):
            if bits & width:
                planes.append(pack_bits(codes & ((1 << width) - 1), width))
                codes = codes >> width
        new.copy_(torch.cat(planes, dim=1))
    return replace(weight, data=data)
