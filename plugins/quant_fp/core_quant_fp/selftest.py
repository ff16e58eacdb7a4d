"""The weight formats in which `core selftest` serves its models."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import max_pool2d

from core.testing import FormatCase

_BLOCK = 128
_FP8 = torch.float8_e4m3fn


def _to_block_fp8(folder: Path) -> None:
    """Store the projections as DeepSeek publishes them: fp8, with a scale for each block."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = _quantize_blocks(tensors[name].float())
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    }
    (folder / "config.json").write_text(json.dumps(config))


def _quantize_blocks(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = max_pool2d(matrix.abs()[None], _BLOCK, ceil_mode=True)[0] / torch.finfo(_FP8).max
    # Seeded blocks have nearly equal peaks, which would hide a scale taken from the wrong block.
    scales *= 1 + torch.arange(scales.numel()).view_as(scales) % 5
    spread = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return (matrix / spread[: matrix.shape[0], : matrix.shape[1]]).to(_FP8), scales


CASES = (
    FormatCase("fp8", tolerance=0.15, settings={"quantization": "fp8"}),
    FormatCase(
        "block-fp8", tolerance=0.15, settings={"kv_cache_dtype": "fp8"}, convert=_to_block_fp8
    ),
    FormatCase("mxfp4", tolerance=0.15, settings={"quantization": "mxfp4"}),
    FormatCase("nvfp4", tolerance=0.04, settings={"quantization": "nvfp4"}),
    FormatCase("int4", tolerance=0.04, settings={"quantization": "int4"}),
    FormatCase("fp6", tolerance=0.04, settings={"quantization": "fp6"}),
)
