"""Quantised checkpoints as other tools write them, made with torch's dtypes and ml_dtypes alone."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def fp8(block=None, shape=lambda rows: (rows, 1), name="weight_scale", dtype=torch.float32):
    """`block` is (rows, columns), with None for all of them."""

    def encode(weight):
        rows, columns = (b or n for b, n in zip(block or (None, None), weight.shape, strict=True))
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[
            0
        ]
        scales = peaks / 448
        if dtype != torch.float32:
            scales = scales.log2().ceil().exp2()
        spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = scales if block and block[1] else scales.reshape(shape(len(scales)))
        return {"weight": codes, name: stored.to(dtype)}, codes.float() * spread

    return encode


def mxfp4(name="weight"):
    import ml_dtypes  # here, since `make test-gpu` imports this module on hosts that lack it

    def encode(weight):
        groups = weight.unflatten(1, (-1, 32))
        exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
        scaled = (groups / exponents.exp2()).clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn)
        codes = torch.from_numpy(scaled.view(np.uint8)).flatten(1)
        tensors = {
            name: codes[:, ::2] | codes[:, 1::2] << 4,
            "weight_scale": (exponents[..., 0] + 127).to(torch.uint8),
        }
        return tensors, (torch.from_numpy(scaled.astype(np.float32)) * exponents.exp2()).flatten(1)

    return encode


def read_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def rewrite(source, folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    shutil.copy(source / "generation_config.json", folder) if source != folder else None
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def is_projection(module):
    return "layers" in module and not module.endswith((".gate", "eh_proj", "tokens", ".head"))


def convert(source, folder, config, encoder_for):
    """Returns the quantised checkpoint, and a plain one of its dequantised weights."""
    plain, stored = read_tensors(source), {}
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and is_projection(module) and (encode := encoder_for(module)):
            tensors, plain[name] = encode(tensor.float())
            stored |= {f"{module}.{suffix}": value for suffix, value in tensors.items()}
        else:
            stored[name] = tensor
    quantized = rewrite(source, folder / "quantized", stored, quantization_config=config)
    return quantized, rewrite(source, folder / "dequantized", plain)


BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
QUARK_FP4 = {"weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}}
QUARK_MXFP4 = {"quant_method": "quark", "global_quant_config": QUARK_FP4, "exclude": ["lm_head"]}
block_fp8 = fp8((128, 128), name="weight_scale_inv")
