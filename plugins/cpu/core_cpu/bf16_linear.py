"""Linear layers on bf16 units, in the layout of csrc/bf16_linear.cpp."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from core.weights import Weight
from core_cpu.abi import CHUNK
from core_cpu.launch import as_rows, empty, launch
from core_cpu.library import bfloat16_units
from core_cpu.memory import weight_arena

_WIDTH = 32


def repack(weight: Weight) -> Weight:
    padded = pad(weight.data, (0, -weight.inputs % CHUNK, 0, -weight.outputs % _WIDTH))
    panels = padded.contiguous().view(torch.int32).unflatten(0, (-1, _WIDTH)).mT
    packed = weight_arena.empty(panels.numel(), torch.int32)
    return replace(weight, data=packed.view(panels.shape).copy_(panels))


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    rows, out = as_rows(x, weight.inputs), empty((*x.shape[:-1], weight.outputs))
    shape, amx = (rows.shape[0], weight.outputs, weight.inputs), bfloat16_units() == "amx"
    launch("bf16_linear", out, rows, rows.stride(0), weight.data, bias, amx, *shape)
    return out
