"""NVFP4's global scales, ModelOpt's settings, and what is refused."""

import json

import pytest
import torch

from core.errors import StartupError
from core.inspection import inspect_model
from core.plugins.configuration import configure
from core.testing import check_format
from tests.support import quantized as q
from tests.support.oracle import reference_model, tiny
from tests.support.published import LAYOUTS, modelopt
from tests.support.wrappers import edit_config

UP = "model.layers.1.mlp.up_proj"
PRODUCER = {"producer": {"name": "modelopt", "version": "0.33.0"}}


@pytest.mark.parametrize("layout", ["nvfp4", "modelopt-nvfp4"])
def test_each_fused_part_keeps_its_own_global_scale(llama, tmp_path, layout):
    tensors = q.read_tensors(llama)
    tensors[f"{UP}.weight"] *= 37
    source = q.rewrite(llama, tmp_path / "source", tensors)
    quantized, dequantized = q.convert(source, tmp_path, *LAYOUTS[layout])
    ours = tiny(quantized, platform="reference")._engine.model_runner.graph_runner.model
    ((_, fused, *_),) = ours.model.layers[1].mlp.gate_up_proj.pieces
    mlp = reference_model(dequantized).model.layers[1].mlp
    expected = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    values = fused.dequantize(slice(None), torch.float32)
    torch.testing.assert_close(values, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("stated", [None, PRODUCER | {"quant_algo": "NVFP4"}, {"kv_bits": 8}])
def test_settings_that_name_no_method_in_config_json(llama, tmp_path, stated):
    folder, dequantized = q.convert(llama, tmp_path, stated, LAYOUTS["modelopt-nvfp4"][1])
    if not stated:
        edit_config(folder, lambda config: config.pop("quantization_config"))
    if "producer" not in (stated or {}):
        settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
        separate = json.dumps(PRODUCER | {"quantization": settings})
        (folder / "hf_quant_config.json").write_text(separate)
    check_format(folder, original=dequantized, tolerance=2e-7, quantization="modelopt_fp4")


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"quant_algo": "W4A16_AWQ"}, {}, "W4A16_AWQ"),
        ({"group_size": 32}, {}, "NVFP4 in groups of 32"),
        ({"quant_algo": "MIXED_PRECISION"}, {}, "not as modelopt writes it.*quantized_layers"),
        ({"quant_algo": "FP8"}, {}, "stored as torch.uint8"),
        ({}, {"weight_scale_2": None}, f"{UP}.weight is quantised, but has no weight_scale_2"),
        ({}, {"weight_scale_2": torch.ones(2)}, r"weight_scale_2.*\[2\]"),
        ({}, {"weight_scale": torch.ones(288, 10)}, "scales are e4m3fn"),
        ({}, {"pre_quant_scale": torch.ones(160)}, "without AWQ"),
    ],
)
def test_faults_are_named_before_weights_load(llama, tmp_path, changes, tensors, message):
    folder, _ = q.convert(
        llama, tmp_path, modelopt("NVFP4") | changes, LAYOUTS["modelopt-nvfp4"][1]
    )
    stored = q.read_tensors(folder) | {f"{UP}.{name}": each for name, each in tensors.items()}
    q.rewrite(folder, folder, {name: each for name, each in stored.items() if each is not None})
    with pytest.raises(StartupError, match=message):
        inspect_model(*configure(model=folder))


def test_a_global_scale_that_is_not_a_number_is_named(llama, tmp_path):
    folder, _ = q.convert(llama, tmp_path, *LAYOUTS["nvfp4"])
    damaged = q.read_tensors(folder) | {f"{UP}.weight_global_scale": torch.tensor([torch.nan])}
    with pytest.raises(StartupError, match=f"{UP}.weight_global_scale is nan"):
        tiny(q.rewrite(folder, folder, damaged), platform="reference")
