"""Whole models on the GPU platforms' own kernels, streams and graphs, under --emulate."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from core import SamplingParams
from core.plugins import Registry
from core.testing import check_model, check_platform
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.checkpoints import random_tokens
from tests.support.families import FAMILIES, HYBRIDS
from tests.support.gpus import emulating, providers, write_model
from tests.support.mtp import MTP, QwenMTP
from tests.support.oracle import errors, reference_model, tiny
from tests.support.published import LAYOUTS

FULL = pytest.mark.full
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 128}
TINY = {"max_num_seqs": 2, "max_num_batched_tokens": 48}
MATRIX = product(
    ["gfx90a", "gfx942", "gfx950", "sm_86", "sm_90"],
    ["llama", "deepseek-v3"],
    ["16-bit", "block-fp8", "mxfp4"],
)
# Bounds on the mean logprob error from transformers in fp32. The reference ops could share a fault
# with the kernels, so being as accurate as they are is not enough. Seeded weights amplify rounding:
# the reference ops' own errors reach 0.039, 0.27, 0.027 and 0.87.
MEAN_ERROR = {"16-bit": 0.06, "block-fp8": 0.35, "mxfp4": 0.06, "mxfp4 inputs": 1.1}


def assert_all_on_triton(llm, caplog):
    assert {provider for _, provider in providers(llm)} == {"core_triton"}
    assert not [record for record in caplog.records if record.name.startswith("core")]
    assert llm._engine.model_runner.graph_runner._captures


@FULL
@pytest.mark.parametrize(("target", "family", "weights"), list(MATRIX))
def test_as_accurate_as_the_reference_ops(tmp_path, monkeypatch, caplog, target, family, weights):
    folder, dequantized, settings = write_model(tmp_path, family, weights)
    settings |= emulating(target) | SMALL
    model, prompt = reference_model(dequantized), random_tokens(400)

    llm = tiny(folder, strict_kernels=True, **settings)
    ours = errors(llm, model, prompt, decode=6).mean()
    assert_all_on_triton(llm, caplog)

    monkeypatch.setattr(Registry, "kernels", ())
    theirs = errors(tiny(folder, **settings), model, prompt, decode=6).mean()
    print(f"{target} {family} {weights}: {ours:.4f}, against {theirs:.4f}: {ours / theirs:.2f}")
    assert ours <= 1.5 * theirs
    native = (target, weights) == ("gfx950", "mxfp4")
    assert ours < MEAN_ERROR["mxfp4 inputs" if native else weights]


def test_a_block_fp8_model_with_an_fp8_cache(tmp_path, caplog):
    folder, dequantized, settings = write_model(tmp_path, "llama", "block-fp8")
    settings |= emulating("gfx942") | {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    llm = tiny(folder, strict_kernels=True, **settings)
    error = errors(llm, reference_model(dequantized), random_tokens(48), decode=2).mean()
    print(error)
    assert error < MEAN_ERROR["block-fp8"]
    assert_all_on_triton(llm, caplog)


@FULL
@pytest.mark.parametrize(
    "family", ["mistral", "gpt2", "cohere-qk-norm", "dbrx", "deepseek-v3.2", *HYBRIDS]
)
def test_in_fp32_a_family_matches_transformers(family):
    settings = emulating("gfx942") | TINY | {"strict_kernels": True}
    print(
        check_model(hub.saved(family), tolerance=1e-4, prompt_tokens=80, new_tokens=4, **settings)
    )


@FULL
@pytest.mark.parametrize(
    ("family", "target"),
    [("qwen3.5-moe", "sm_90"), ("nemotron3", "gfx942"), ("gemma4-moe", "gfx950")],
)
def test_a_hybrid_family_in_bf16(caplog, family, target):
    llm = tiny(hub.saved(family), dtype="bfloat16", **emulating(target) | TINY)
    error = errors(llm, hub.oracle(family), random_tokens(80), decode=3).mean()
    print(error)
    assert error < MEAN_ERROR["16-bit"]
    assert_all_on_triton(llm, caplog)


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_gpt_oss_from_its_published_mxfp4(tmp_path, caplog, target):
    tensors = hub.with_mxfp4_experts(hub.weights("gpt-oss"))
    folder = hub.write_as_on_the_hub(tmp_path, "gpt-oss", tensors)
    oracle = deepcopy(hub.oracle("gpt-oss"))
    for name, weight in oracle.state_dict().items():
        if name not in tensors:
            packed = (tensors[f"{name}_{part}"] for part in ("blocks", "scales"))
            weight.copy_(convert_moe_packed_tensors(*packed, dtype=torch.float32))
    llm = tiny(folder, dtype="bfloat16", **emulating(target) | TINY)
    error = errors(llm, oracle, random_tokens(80), decode=3).mean()
    print(error)
    assert error < MEAN_ERROR["mxfp4"]
    assert_all_on_triton(llm, caplog)


@FULL
def test_drafts_and_a_prefix_hit_on_recurrent_state(tmp_path, always_draft):
    checkpoint, prompt = QwenMTP(tmp_path, "qwen3.5-moe"), random_tokens(70)
    settings = emulating("sm_90") | {"max_num_seqs": 1, "max_num_batched_tokens": 64}
    llm = tiny(checkpoint.folder, dtype="float32", speculative_config=MTP, **settings)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    first, second = (llm.generate([prompt], params)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    for output in (first, second):
        (answer,) = output.outputs
        logits = checkpoint.main(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, 69:-1]
        expected, tokens = logits.log_softmax(-1).max(-1)
        assert list(answer.token_ids) == tokens.tolist()
        assert answer.cumulative_logprob == pytest.approx(expected.sum().item(), abs=2e-4)


@FULL
@pytest.mark.trials
@pytest.mark.parametrize(("platform", "target"), [("rocm", "gfx942"), ("cuda", "sm_90")])
def test_the_platform_conforms(platform, target):
    check_platform(platform, emulate=target, strict_kernels=True)


@FULL
@pytest.mark.parametrize("kernel", [{}, {"attention": "reference"}])
def test_a_replayed_step_equals_an_eager_one(tiny_llama, kernel):
    prompts = [random_tokens(length, seed=length) for length in (3, 5, 12)]
    params = [SamplingParams(max_tokens=n, seed=n, logprobs=2, ignore_eos=True) for n in (2, 3, 4)]
    settings = emulating("sm_90") | {"max_num_seqs": 3, "max_num_batched_tokens": 16}
    eager, replaying = (
        tiny(tiny_llama, enforce_eager=each, kernel=kernel, **settings) for each in (True, False)
    )
    outputs = [[o.outputs for o in llm.generate(prompts, params)] for llm in (eager, replaying)]
    assert outputs[0] == outputs[1]
    pieces = len(replaying._engine.model_runner.graph_runner._captures[3, 1].replay.calls)
    eager_calls = 3 if kernel else 0  # the backend's `prepare`, and each layer's attention
    assert pieces == 2 * eager_calls + 1


@FULL
@pytest.mark.parametrize(
    ("layout", "target"),
    [("modelopt-nvfp4", "gfx942"), ("gptq-desc-act", "sm_90"), ("awq", "gfx950"), ("awq", "sm_80")],
)
def test_a_published_format_with_experts(tmp_path, caplog, layout, target):
    model_type, config = FAMILIES["qwen3-moe"]
    shape = {
        "hidden_size": 128,
        "head_dim": 32,
        "moe_intermediate_size": 96,
        "num_hidden_layers": 1,
    }
    plain = checkpoints.write(tmp_path / "plain", model_type, **config | shape)
    folder, dequantized = q.convert(plain, tmp_path, *LAYOUTS[layout])
    llm = tiny(folder, dtype="float32", strict_kernels=True, **emulating(target) | TINY)
    assert errors(llm, reference_model(dequantized), random_tokens(40), decode=2).max() < 2e-4
    assert_all_on_triton(llm, caplog)
