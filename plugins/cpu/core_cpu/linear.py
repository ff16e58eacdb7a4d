from dataclasses import replace

import torch
from torch import Tensor

from core.weights import Weight
from core_cpu.abi import ELEMENTS
from core_cpu.launch import dense, empty, launch
from core_cpu.library import native
from core_cpu.memory import WeightArena

_arena = WeightArena()


def repack(weight: Weight) -> Weight:
    """Into the panels that both kernels below read, so that a tied head needs no second copy."""
    padded = -(-weight.outputs // native().PANEL) * native().PANEL
    packed = _arena.empty(padded * weight.inputs, weight.data.dtype)
    element = ELEMENTS[weight.packing.element]
    launch("repack", packed, weight.data.contiguous(), element, weight.outputs, weight.inputs)
    return replace(weight, data=packed)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.outputs, weight.inputs
    x, element = dense(x, width=inputs), ELEMENTS[weight.packing.element]
    out = empty((*x.shape[:-1], outputs))
    launch(
        "linear", out, x, inputs, weight.data, element, bias, x.numel() // inputs, outputs, inputs
    )
    return out


def embedding(ids: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    ids, element = dense(ids, torch.int32), ELEMENTS[weight.packing.element]
    out = empty((*ids.shape, weight.inputs))
    launch("embedding", out, ids, weight.data, element, ids.numel(), weight.outputs, weight.inputs)
    return out
