"""Drafters with a checkpoint on the GPU platforms: emulated, and compiled at full size."""

import json
import subprocess
import sys

import pytest

from core import SamplingParams
from core_triton.runtime import stalls
from core_triton.runtime.graphs import GraphCapturer
from tests.configs import SHAPES, model_argument
from tests.core.test_drafters import check_drafts
from tests.plugins.triton_kernels.test_compiled import ROOT, assert_sound, compiling, report
from tests.support.drafters import PROMPTS, acceptance, drafter, drafting
from tests.support.gpus import emulating

FULL = pytest.mark.full
SHORT = ([PROMPTS[1]], SamplingParams(max_tokens=9, temperature=0, ignore_eos=True))


@pytest.fixture
def _quick_start(monkeypatch):
    """The interpreter needs no profile, and one graph for a step with a prefill will do."""
    monkeypatch.setattr("core.worker.model_runner.ModelRunner.profile_run", lambda _: None)
    monkeypatch.setattr(GraphCapturer, "token_sizes", lambda *_: [8])


@pytest.mark.parametrize(
    ("name", "target"),
    [("dflash small", "gfx942"), pytest.param("eagle3 small", "sm_90", marks=FULL)],
)
@pytest.mark.usefixtures("always_draft", "_quick_start")
def test_emulated_drafts_match(name, target):
    oracle, settings = drafter(name), emulating(target) | {"max_num_seqs": 1}
    check_drafts(oracle, drafting(oracle, enforce_eager=True, **settings), *SHORT, every=1)


@FULL
@pytest.mark.parametrize(
    ("name", "target"),
    [("dflash small", "sm_90"), ("eagle3 small", "gfx942"), ("copy of llama", "gfx942")],
)
@pytest.mark.usefixtures("always_draft", "_quick_start")
def test_emulated_graphs_accept_what_the_cpu_does_and_nothing_stalls(name, target, caplog):
    oracle, settings = drafter(name), emulating(target) | {"max_num_seqs": 1}
    (want,) = drafting(oracle).generate(*SHORT)
    llm = drafting(oracle, strict_kernels=True, **settings)
    with stalls.watch(True) as found:
        (got,) = llm.generate(*SHORT)
    assert not found
    assert got.outputs[0].token_ids == want.outputs[0].token_ids
    assert acceptance([got]) == acceptance([want]) > 0
    assert "cannot be captured" not in caplog.text


def real_drafter(folder, method):
    """The shapes of the drafters that are published for 8B models. Returns the engine's config."""
    config = SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 1}
    if method == "eagle3":
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000}
    else:
        block = {"mask_token_id": 128002, "target_layer_ids": [1, 8, 15, 22, 29]}
        config |= {"architectures": ["DFlashDraftModel"], "dflash_config": block}
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "num_speculative_tokens": 3 if method == "eagle3" else 15}


@FULL
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_compiled_at_a_real_size(tmp_path, method, target):
    config = json.dumps(real_drafter(tmp_path, method), separators=(",", ":"))
    flags = f"--target {target} --strict-kernels --speculative-config {config}"
    rows, output = report("llama-3.1-8b", flags, overrides={})
    assert_sound(rows)
    print(output)


@FULL
@pytest.mark.parametrize(("method", "target"), [("eagle3", "sm_90"), ("dflash", "gfx942")])
def test_no_step_needs_a_variant_that_was_not_tried_and_warmed(tmp_path, method, target):
    config = real_drafter(tmp_path, method)
    settings = json.dumps({"model": model_argument("llama-3.1-8b"), "speculative_config": config})
    command = [sys.executable, "-m", "tests.plugins.triton_kernels.variants", target, "2", settings]
    found = json.loads(subprocess.check_output(command, env=compiling(), cwd=ROOT))
    assert len(found["served"]) > 8
    assert found["unwarmed"] == found["untried"] == []
