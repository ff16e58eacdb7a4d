"""Whole models on the GPU platforms' own kernels, streams and graphs, under --emulate."""

from itertools import product

import pytest

from core import SamplingParams
from core.plugins import Registry
from core.testing import check_model, check_platform
from tests.support.checkpoints import random_tokens
from tests.support.gpus import emulating, providers, write_model
from tests.support.oracle import errors, reference_model, tiny

MATRIX = product(
    ["gfx90a", "gfx942", "gfx950", "sm_86", "sm_90"],
    ["llama", "deepseek-v3"],
    ["16-bit", "block-fp8", "mxfp4"],
)
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 128}


@pytest.mark.full
@pytest.mark.parametrize(("target", "family", "weights"), list(MATRIX))
def test_as_accurate_as_the_reference_ops(tmp_path, monkeypatch, caplog, target, family, weights):
    folder, dequantized, settings = write_model(tmp_path, family, weights)
    settings |= emulating(target) | SMALL
    model, prompt = reference_model(dequantized), random_tokens(400)

    llm = tiny(folder, strict_kernels=True, **settings)
    assert {provider for _, provider in providers(llm)} == {"core_triton"}
    assert not [record for record in caplog.records if record.name.startswith("core")]
    ours = errors(llm, model, prompt, decode=6).mean()
    assert llm._engine.model_runner.graph_runner._captures

    monkeypatch.setattr(Registry, "kernels", ())
    theirs = errors(tiny(folder, **settings), model, prompt, decode=6).mean()
    print(f"{target} {family} {weights}: {ours:.4f}, against {theirs:.4f}: {ours / theirs:.2f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize(
    "family",
    [
        "mistral",
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in ("gpt2", "cohere-qk-norm", "dbrx", "deepseek-v3.2")
        ),
    ],
)
def test_in_fp32_a_family_matches_transformers(tmp_path, family):
    folder = write_model(tmp_path, family, "16-bit")[0]
    settings = emulating("gfx942") | SMALL
    check_model(folder, prompt_tokens=140, new_tokens=4, strict_kernels=True, **settings)


@pytest.mark.full
@pytest.mark.parametrize(("platform", "target"), [("rocm", "gfx942"), ("cuda", "sm_90")])
def test_the_platform_conforms(platform, target):
    check_platform(platform, emulate=target, strict_kernels=True)


@pytest.mark.parametrize(
    "kernel", [pytest.param({}, marks=pytest.mark.full), {"attention": "reference"}]
)
def test_a_replayed_step_equals_an_eager_one(tiny_llama, kernel):
    prompts = [random_tokens(length, seed=length) for length in (3, 15, 40)]
    params = [SamplingParams(max_tokens=n, seed=n, logprobs=2, ignore_eos=True) for n in (3, 5, 7)]
    settings = emulating("sm_90") | {"max_num_seqs": 3, "max_num_batched_tokens": 32}
    eager, replaying = (
        tiny(tiny_llama, enforce_eager=each, kernel=kernel, **settings) for each in (True, False)
    )
    outputs = [[o.outputs for o in llm.generate(prompts, params)] for llm in (eager, replaying)]
    assert outputs[0] == outputs[1]
    pieces = len(replaying._engine.model_runner.graph_runner._captures[3, 1].replay.calls)
    assert pieces == (5 if kernel else 1)
