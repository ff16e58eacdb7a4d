"""Tests specific to DeepSeek. The plain comparisons are in tests/plugins/test_families.py."""

import json

import pytest
import torch

from core.errors import StartupError
from core.plugins import Registry
from core.testing import check_model
from core.weights import quantize
from core_models_deepseek.attention import softmax_scale
from core_quant_fp.recipes import MXFP4
from tests.core.test_batching import stress
from tests.plugins.cpu.test_capture import replayed_and_eager
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.families import LIMIT, YARN
from tests.support.oracle import errors, reference_model, tiny

PROMPT = checkpoints.random_tokens(150)
ONE_STEP = {"prompt_tokens": 150, "max_num_batched_tokens": 256, "tolerance": LIMIT}
full = pytest.mark.full
PLATFORMS = ["cpu", pytest.param("reference", marks=full)]


@pytest.fixture(scope="module")
def v3():
    return hub.saved("deepseek-v3")


@pytest.fixture(scope="module")
def v32():
    return hub.saved("deepseek-v3.2")


def without_routing_bias(folder, tmp_path):
    tensors = q.read_tensors(folder)
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"].zero_()
    return q.rewrite(folder, tmp_path, tensors)


@pytest.mark.parametrize("mistake", ["softmax scale", "rope pairing", "routing bias", "top-k"])
def test_the_comparison_catches_each_classic_mistake(v32, tmp_path, monkeypatch, mistake):
    folder = without_routing_bias(v32, tmp_path) if mistake == "routing bias" else v32
    overrides = {"rope pairing": {"rope_interleave": False}, "top-k": {"index_topk": 512}}
    if mistake == "softmax scale":
        monkeypatch.setattr("core_models_deepseek.attention.softmax_scale", lambda _: 32**-0.5)
    llm = tiny(
        folder, platform="reference", dtype="float32", hf_overrides=overrides.get(mistake, {})
    )
    error = errors(llm, hub.oracle("deepseek-v3.2"), PROMPT).max()
    print(f"{mistake}: {error:.2f}")
    assert error > 0.2


@pytest.mark.parametrize(("mscale", "expected"), [(1.0, 0.1352338), (0.707, 0.1147214)])
def test_the_real_softmax_scales(mscale, expected):
    class Config:
        qk_nope_head_dim, qk_rope_head_dim = 128, 64
        rope_parameters = YARN | {"factor": 40, "mscale": mscale, "mscale_all_dim": mscale}

    assert softmax_scale(Config) == pytest.approx(expected, abs=1e-7)


def test_the_hubs_own_config_keys(v3, tmp_path):
    config = json.loads((v3 / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {
        "type": rope.pop("rope_type"),
        **rope,
        "beta_fast": 32,
        "beta_slow": 1,
    }
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    folder = q.rewrite(v3, tmp_path, q.read_tensors(v3))
    (folder / "config.json").write_text(json.dumps(config))
    check_model(folder, reference=v3, new_tokens=0, **ONE_STEP)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("config", "encoder"),
    [
        (q.BLOCK_FP8 | {"weight_block_size": [64, 64]}, q.fp8((64, 64), name="weight_scale_inv")),
        (q.QUARK_MXFP4, q.mxfp4()),
    ],
    ids=["block-fp8", "mxfp4"],
)
def test_quantised_checkpoints(v3, tmp_path, caplog, platform, config, encoder):
    quantized, dequantized = q.convert(v3, tmp_path, config, lambda _: encoder)
    check_model(quantized, reference=dequantized, new_tokens=10, platform=platform, **ONE_STEP)
    assert not [record for record in caplog.records if record.name.startswith("core")]


def test_quantising_at_load_covers_the_experts_and_spares_the_router(v3, tmp_path):
    def encode(weight):
        return {}, quantize(weight, MXFP4).dequantize(slice(None), torch.float32)

    _, dequantized = q.convert(v3, tmp_path, None, lambda _: encode)
    check_model(v3, reference=dequantized, new_tokens=0, quantization="mxfp4", **ONE_STEP)


def test_experts_in_two_formats_are_refused(v3, tmp_path):
    folder, _ = q.convert(v3, tmp_path, q.BLOCK_FP8, lambda m: None if ".5." in m else q.block_fp8)
    with pytest.raises(StartupError, match=r"experts.5.gate_proj is float32.*one format"):
        tiny(folder)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_real_cache_holds_576_values_a_token_a_layer(v3, platform):
    real = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    llm = tiny(v3, platform=platform, load_format="dummy", hf_overrides=real, kv_cache_dtype="fp8")
    cache = llm._engine.model_runner.graph_runner.model.model.layers[0].self_attn.attn.cache
    assert sum(tensor[0].nbytes for tensor in cache.tensors.values()) == 16 * 576


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_fp8_cache_rounds_the_latent_and_the_rope_key(v3, platform):
    def rounding(expand):
        return lambda *both: expand(*(x.to(torch.float8_e4m3fn).float() for x in both))

    model = reference_model(v3)
    llm = tiny(v3, platform=platform, kv_cache_dtype="fp8", max_num_batched_tokens=64)
    assert errors(llm, model, PROMPT).mean() > 0.02
    for layer in model.model.layers:
        layer.self_attn.expand_kv = rounding(layer.self_attn.expand_kv)
    assert errors(llm, model, PROMPT, decode=5).mean() < 0.002


def test_results_do_not_depend_on_batching_prefix_hits_or_preemption(v32):
    solo = tiny(v32, enable_prefix_caching=False, enforce_eager=True)
    llm = tiny(v32, num_gpu_blocks_override=26, max_num_batched_tokens=50)
    assert stress(llm, solo, seed=0) > 0
    assert llm._engine.scheduler.preemptions > 0


def test_a_decode_step_is_one_native_call(v32):
    assert len(replayed_and_eager(v32)[1, 1].replay.calls) == 1


@pytest.mark.parametrize(
    "op",
    [
        "indexer",
        "dispatch",
        *(
            pytest.param(op, marks=full)
            for op in ("mla", "head_linear", "route", "grouped_linear", "combine")
        ),
    ],
)
def test_replay_with_an_op_on_the_reference(v32, op):
    assert replayed_and_eager(v32, kernel={op: "reference"}, enable_prefix_caching=False)


def test_without_the_wheel_it_is_named(v3, monkeypatch):
    others = Registry(tuple(p for p in Registry.discover().plugins if p.name != "deepseek"))
    monkeypatch.setattr(Registry, "discover", lambda selection: others)
    with pytest.raises(StartupError, match="Install the core-llm-deepseek wheel"):
        tiny(v3)
