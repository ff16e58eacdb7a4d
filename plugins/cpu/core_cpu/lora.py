"""The LoRA update of a projection."""

import torch
from torch import Tensor

from core.ops import LoraWeight
from core_cpu.abi import ELEMENTS
from core_cpu.launch import as_heads, contiguous, launch


def lora(
    out: Tensor,
    x: Tensor,
    weight: LoraWeight,
    slots: Tensor,
    ids: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    tokens, width = len(slots), out.shape[1]
    if (out.shape, out.stride(2)) != ((tokens, width, weight.b.shape[3]), 1):
        raise ValueError(f"cannot update the shape {list(out.shape)} with strides {out.stride()}")
    x = as_heads(x, (tokens, width, weight.a.shape[4]), strided_heads=True)
    ids, places = (None if t is None else contiguous(t, torch.int32, width) for t in (ids, places))
    element = ELEMENTS[str(weight.a.dtype).removeprefix("torch.")]
    launch(
        "lora",
        *(out, *out.stride()[:2], x, *x.stride()[:2]),
        *(weight.a, weight.b, element, weight.ranks, weight.bounds, *weight.a.shape[1:]),
        *(slots, ids, places, tokens, width),
    )
