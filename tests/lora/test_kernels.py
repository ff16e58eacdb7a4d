"""The Triton kernels: in whole models under --emulate, and compiled for real targets.

The op's own cases are with the other kernels', in tests/plugins.
"""

import json
import subprocess
import sys

import pytest

from core.testing.oracle import differences
from tests.configs import model_argument
from tests.lora.adapters import (
    DENSE,
    EXPERTS,
    MLA,
    NEW_TOKENS,
    assert_matches_peft,
    generate,
    no_adapter,
    write_adapter,
)
from tests.lora.builds import SPECS
from tests.plugins.triton_kernels.test_compiled import ROOT, SHALLOW, compiling
from tests.support import checkpoints
from tests.support.families import DEEPSEEK
from tests.support.gpus import emulating, write_model
from tests.support.oracle import tiny

FULL = pytest.mark.full
SMALL = {"enable_lora": True, "max_num_seqs": 2, "max_num_batched_tokens": 16}


def test_graphs_serve_an_adapter_that_was_loaded_after_their_capture(tmp_path):
    base = checkpoints.write(tmp_path / "base", "llama", num_hidden_layers=1)
    modules = ["embed_tokens", "v_proj", "lm_head"]
    adapter = write_adapter(base, tmp_path / "a", target_modules=modules)
    settings = SMALL | emulating("gfx942") | {"lora_target_modules": modules}
    with tiny(base, dtype="float32", strict_kernels=True, **settings) as llm:
        runner = llm._engine.model_runner
        assert (2, 1) in runner.graph_runner._captures
        assert_matches_peft(llm, [adapter, no_adapter(base)], length=2)
        kernels = {layer._site.implementation.__module__ for layer in runner.adapters._layers}
    assert kernels == {"core_triton.kernels.lora"}


@FULL
def test_mla_and_experts_in_fp32(tmp_path):
    few = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    few |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    base = checkpoints.write(tmp_path / "base", "deepseek_v3", **DEEPSEEK | few)
    adapter = write_adapter(base, tmp_path / "a", target_modules=MLA, target_parameters=EXPERTS)
    small = SMALL | {"enforce_eager": True}
    with tiny(base, dtype="float32", strict_kernels=True, **emulating("sm_90"), **small) as llm:
        assert_matches_peft(llm, [adapter, no_adapter(base)], length=3)


@FULL
def test_over_fp8_weights_in_bf16(tmp_path):
    folder, twin, _ = write_model(tmp_path, "llama", "block-fp8")
    adapter, base = write_adapter(twin, tmp_path / "a", target_modules=DENSE), no_adapter(twin)
    small = SMALL | {"max_num_seqs": 1, "enforce_eager": True}
    with tiny(folder, strict_kernels=True, **emulating("gfx950"), **small) as llm:
        (output,) = generate(llm, [adapter], length=26)
    right, wrong = (differences(output, each.oracle, NEW_TOKENS).mean() for each in (adapter, base))
    print(right, wrong)
    assert right < min(0.35, wrong / 2)  # the bound of such weights without an adapter


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
def test_the_kernels_compile(target):
    command = [sys.executable, "-m", "tests.lora.builds", target]
    builds = json.loads(subprocess.check_output(command, env=compiling(), cwd=ROOT))
    assert len({(each["layer"], each["kernel"]) for each in builds}) == 2 * len(SPECS)
    assert not [each for each in builds if each["fault"] or each["spills"]]
    assert all(each["matrix"] for each in builds if each["layer"] != "router")  # that is in fp32


@FULL
def test_no_step_reads_the_device_or_needs_a_variant_that_was_not_tried_and_warmed():
    settings = {"model": model_argument("deepseek-r1"), "hf_overrides": SHALLOW}
    settings |= {"enable_lora": True, "max_loras": 4}
    command = [sys.executable, "-m", "tests.plugins.triton_kernels.variants", "gfx942", "8"]
    output = subprocess.check_output([*command, json.dumps(settings)], env=compiling(), cwd=ROOT)
    found = json.loads(output)
    assert any("shrink" in variant for variant in found["served"])
    assert not found["unwarmed"], "\n".join(found["unwarmed"])
    assert not found["untried"], "\n".join(found["untried"])
