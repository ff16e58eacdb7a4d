"""The integer formats in which `core selftest` serves its models."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from core.testing import FormatCase
from core.weights import pack_bits

_GROUP = 128


def _convert(
    encode: Callable[[Tensor], dict[str, Tensor]], settings: dict[str, Any], folder: Path
) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        encoded, module = encode(tensors.pop(name).float()), name.removesuffix(".weight")
        tensors |= {f"{module}.{suffix}": each.contiguous() for suffix, each in encoded.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def _gptq(matrix: Tensor) -> dict[str, Tensor]:
    """Four bits with zero points and scattered groups, which reaches most of the integer paths."""
    inputs = matrix.shape[1]
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
    index = order.argsort() // _GROUP
    high, low = (
        max_pool1d(sign * matrix[:, order], _GROUP, ceil_mode=True).relu() for sign in (1, -1)
    )
    # Seeded groups have nearly equal ranges, which would hide a scale taken from the wrong one.
    spread = 1 + torch.arange(high.numel()).view_as(high) % 3 / 4
    scales = ((high + low) / 15 * spread).clamp(min=1e-4).half()
    zeros = (low / scales).round().clamp(0, 15)
    codes = (matrix / scales[:, index] + zeros[:, index]).round().clamp(0, 15)
    packed = {"qweight": _words(codes).T, "qzeros": _words(zeros.T)}
    return packed | {"scales": scales.T, "g_idx": index.int()}


def _words(codes: Tensor) -> Tensor:
    data = pack_bits(pad(codes.int(), (0, -codes.shape[1] % 8)), 4)
    return data.flatten().view(torch.int32).view(len(data), -1)


def _w8a8(matrix: Tensor) -> dict[str, Tensor]:
    scales = matrix.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
    return {"weight": (matrix / scales).round().to(torch.int8), "weight_scale": scales}


_GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": _GROUP}
_INT8 = {"type": "int", "num_bits": 8}
_W8A8 = {
    "targets": ["Linear"],
    "weights": _INT8 | {"strategy": "channel"},
    "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
}

CASES = (
    FormatCase(
        "gptq",
        tolerance=0.04,
        convert=partial(_convert, _gptq, _GPTQ | {"sym": False, "desc_act": True}),
    ),
    FormatCase(
        "w8a8",
        tolerance=0.08,
        convert=partial(
            _convert, _w8a8, {"quant_method": "compressed-tensors", "config_groups": {"all": _W8A8}}
        ),
    ),
)
