"""The hybrid families from configs and tensors that are named and packed as on the hub."""

import json
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from core.cli import main
from core.errors import StartupError
from core.testing import check_model
from tests.configs import config_folder
from tests.configs.hybrid import SHAPES
from tests.support import hub
from tests.support import quantized as q
from tests.support.families import HYBRIDS, LIMIT
from tests.support.oracle import tiny

SHORT = {"prompt_tokens": 70, "new_tokens": 6, "max_num_batched_tokens": 48, "tolerance": LIMIT}
full = pytest.mark.full


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_hubs_names(tmp_path, family):
    tensors = hub.weights(family)
    if family == "gemma4-shared-kv":  # whose last layers have weights that nothing reads
        tensors["model.layers.4.self_attn.k_proj.weight"] = torch.ones(512, 128)
    folder = hub.write_as_on_the_hub(tmp_path, family, tensors)
    print(f"{family}: {check_model(folder, reference=hub.oracle(family), **SHORT):.1e}")


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=full)])
def test_gpt_oss_in_mxfp4(tmp_path, platform):
    tensors, oracle = (
        hub.with_mxfp4_experts(hub.weights("gpt-oss")),
        deepcopy(hub.oracle("gpt-oss")),
    )
    for name, weight in oracle.state_dict().items():
        if name not in tensors:
            blocks, scales = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    folder = hub.write_as_on_the_hub(tmp_path, "gpt-oss", tensors)
    print(f"{check_model(folder, reference=oracle, platform=platform, **SHORT):.1e}")


@pytest.mark.parametrize("family", ["qwen3.5-moe", pytest.param("qwen3-next", marks=full)])
def test_qwen_in_block_fp8(tmp_path, family):
    """These releases store experts one by one, and leave the narrow projections unquantised."""
    plain, stored = hub.unstacked(hub.weights(family)), {}
    for name, tensor in plain.items():
        module, parts = name.removesuffix(".weight"), {"weight": tensor}
        if module.endswith(("_proj", "_qkv", "_z", "_qkvz")):
            parts, plain[name] = q.block_fp8(tensor)
        stored |= {name.replace(".weight", f".{suffix}"): each for suffix, each in parts.items()}
    reference = q.rewrite(hub.saved(family), tmp_path / "dequantized", plain)
    folder = hub.write_as_on_the_hub(tmp_path / "fp8", family, stored)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": q.BLOCK_FP8}))
    print(f"{family}: {check_model(folder, reference=reference, **SHORT):.1e}")


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[full] * (name != "gemma-4-e2b")) for name in SHAPES]
)
def test_real_sizes_plan_with_transformers_parameter_count(capsys, model):
    folder = config_folder(model)
    flags = ["--platform=auto", "--gpu=b200", "-tp", "8" if "397b" in model else "1"]
    assert main(["plan", str(folder), "--json", *flags]) == 0
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder).get_text_config()
        )
    expected = sum(each.numel() for each in built.parameters())
    assert json.loads(capsys.readouterr().out)["parameters"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "this is an embedding model"),
        ("gemma4-shared-kv", {"num_kv_shared_layers": 3}, "no earlier layer of their type"),
        ("gemma4-shared-kv", {"vocab_size_per_layer_input": 200}, "200 of the 301 tokens"),
        ("nemotron3", {"time_step_limit": [0.0, 0.1]}, r"step size to \[0.0, 0.1\]"),
        ("nemotron3", {"mamba_hidden_act": "gelu"}, "\"silu\", not 'gelu'"),
        ("qwen3.5", {"hidden_act": "gelu"}, "\"silu\", not 'gelu'"),
    ],
)
def test_a_config_whose_mathematics_would_be_wrong_is_refused(family, changes, message):
    with pytest.raises(StartupError, match=message):
        tiny(hub.saved(family), hf_overrides=changes, load_format="dummy")
