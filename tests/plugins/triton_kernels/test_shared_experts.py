"""On a GPU a shared expert runs as one more routed expert, and the model is still the same."""

import pytest
import torch

from core import ops
from core.layers import Experts, GatedMLP, Router
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.checkpoints import random_tokens
from tests.support.families import DEEPSEEK
from tests.support.gpus import emulating
from tests.support.mtp import MTP, QwenMTP
from tests.support.oracle import errors, reference_model, tiny


@pytest.fixture
def joining(monkeypatch):
    """The CPU's kernels, which are far quicker than emulated ones."""
    monkeypatch.setattr("core.platforms.Platform.joins_shared_experts", True)


def layers(llm, kind):
    modules = llm._engine.model_runner.graph_runner.model.modules()
    return [each for each in modules if isinstance(each, kind)]


def shared_counts(llm):
    return {router.rule.shared for router in layers(llm, Router)}


@pytest.mark.parametrize("count", [1, 2])
def test_deepseeks_shared_experts(joining, tmp_path, count):
    folder = checkpoints.write(tmp_path, "deepseek_v3", **DEEPSEEK | {"n_shared_experts": count})
    llm = tiny(folder, dtype="float32")
    assert shared_counts(llm) == {count}
    assert len(layers(llm, GatedMLP)) == DEEPSEEK["first_k_dense_replace"]
    assert errors(llm, reference_model(folder), random_tokens(20), decode=2).max() < 1e-4


@pytest.mark.parametrize("quantization", ["fp8", "mxfp4"])
def test_two_shared_experts_that_are_quantised_at_load(monkeypatch, tmp_path, quantization):
    folder = checkpoints.write(tmp_path, "deepseek_v3", **DEEPSEEK | {"n_shared_experts": 2})
    model, mean_errors = reference_model(folder), {}
    for joins in (False, True):
        monkeypatch.setattr("core.platforms.Platform.joins_shared_experts", joins)
        llm = tiny(folder, dtype="float32", quantization=quantization)
        assert shared_counts(llm) == {2 * joins}
        mean_errors[joins] = errors(llm, model, random_tokens(60), decode=2).mean()
    assert mean_errors[True] < 1.2 * mean_errors[False]


@pytest.mark.parametrize("family", ["qwen3.5-moe", "nemotron3"])
def test_a_gated_shared_expert_and_one_with_no_gate_projection(joining, tmp_path, family):
    llm = tiny(hub.saved(family), dtype="float32")
    assert 0 not in shared_counts(llm)
    assert errors(llm, hub.oracle(family), random_tokens(20), decode=2).max() < 1e-4


def test_beside_experts_that_are_stored_as_one_stack(joining, tmp_path):
    checkpoint = QwenMTP(tmp_path, "qwen3.5-moe")
    llm = tiny(checkpoint.folder, dtype="float32", speculative_config=MTP)
    assert shared_counts(llm) == {1}
    assert errors(llm, checkpoint.main, random_tokens(20), decode=2).max() < 1e-4


def test_a_shared_expert_in_another_format_stays_apart(joining, tmp_path):
    plain = checkpoints.write(tmp_path / "plain", "deepseek_v3", torch.bfloat16, **DEEPSEEK)
    folder, dequantized = q.convert(
        plain, tmp_path, q.BLOCK_FP8, lambda name: None if "shared" in name else q.block_fp8
    )
    llm = tiny(folder, dtype="float32")
    assert shared_counts(llm) == {0}
    assert errors(llm, reference_model(dequantized), random_tokens(20), decode=2).max() < 1e-4


def test_on_triton_with_block_fp8_and_a_16_bit_router(tmp_path):
    shallow = DEEPSEEK | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    plain = checkpoints.write(tmp_path / "plain", "deepseek_v3", torch.bfloat16, **shallow)
    folder, dequantized = q.convert(plain, tmp_path, q.BLOCK_FP8, lambda _: q.block_fp8)
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "enforce_eager": True}
    llm = tiny(folder, **emulating("gfx90a"), dtype="bfloat16", **limits)
    ((router,), (experts,)) = layers(llm, Router), layers(llm, Experts)
    assert router.sites[0].op is ops.linear_fp32
    x = torch.randn(3, router.inputs, generator=torch.manual_seed(0)).bfloat16()
    torch.testing.assert_close(router(x.float()), router(x))  # a model may pass either
    assert experts.weights[0].stack == DEEPSEEK["n_routed_experts"] + router.rule.shared > 0
    assert errors(llm, reference_model(dequantized), random_tokens(6), decode=2).mean() < 0.06
