import json

import pytest
import torch
from core.testing import check_format, check_model, write_checkpoint
from core.weights import quantize
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from frozen_quant.format import PACKING

NAME = "frozen-quant"
LOSS = 0.06  # what two bits of mantissa cost, as a share of a matrix's norm


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), "llama")


@pytest.fixture(scope="module")
def stored(plain, tmp_path_factory):
    """The same model, as a converter to this format would write it."""
    folder, tensors = tmp_path_factory.mktemp("stored"), load_file(plain / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module, weight = name.removesuffix(".weight"), quantize(tensors.pop(name), PACKING)
        tensors |= {f"{module}.codes": weight.data, f"{module}.scales": weight.scales}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": NAME}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def rounded(plain):
    """transformers' model, with the values that the format keeps."""
    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.weight"):
            tensor.copy_(quantize(tensor, PACKING).dequantize(slice(None), torch.float32))
    return model


def test_quantising_at_load_gives_the_weights_back_on_any_ranks(plain):
    check_format(plain, quantization=NAME, tolerance=LOSS)


def test_a_stored_checkpoint_gives_the_weights_back_on_any_ranks(plain, stored):
    check_format(stored, original=plain, tolerance=LOSS)


def test_both_are_served_as_transformers_runs_the_rounded_weights(plain, stored, rounded):
    check_model(plain, reference=rounded, quantization=NAME, platform="reference")
    check_model(stored, reference=rounded, platform="reference")
