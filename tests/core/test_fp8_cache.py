"""`--kv-cache-dtype fp8`, against transformers with keys and values rounded by torch."""

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from core.errors import StartupError
from core.platforms.reference import ReferencePlatform
from core.weights import Capabilities
from tests.support import quantized as q
from tests.support.checkpoints import random_tokens
from tests.support.oracle import errors, reference_model, tiny

PROMPT = random_tokens(60)
# Small enough that the largest values saturate, so that a scale left out or misplaced shows.
K, V = 0.005, 0.003


def rounding(folder, k_scale, v_scale, dtype=torch.float8_e4m3fn):
    def rounded(x, scale):
        limit = torch.finfo(dtype).max
        return (x / scale).clamp(-limit, limit).to(dtype).float() * scale

    def attend(module, query, key, value, *args, **kwargs):
        key, value = rounded(key, k_scale), rounded(value, v_scale)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("rounding", attend)
    model = reference_model(folder)
    model.set_attn_implementation("rounding")
    return model


def with_scales(source, folder, scales):
    extra = {
        f"model.layers.{i}.self_attn.{k}": torch.tensor(v)
        for i in (0, 1)
        for k, v in scales.items()
    }
    return q.rewrite(source, folder, q.read_tensors(source) | extra)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({}, (1, 1)),
        ({"k_scale": K, "v_scale": [V]}, (K, V)),
        ({"k_proj.k_scale": K, "v_proj.v_scale": V}, (K, V)),
        ({"k_proj.output_scale": K, "v_proj.output_scale": V}, (K, V)),
        ({"kv_scale": K}, (K, K)),
    ],
)
def test_each_spelling_of_the_scales(tiny_llama, tmp_path, caplog, platform, scales, expected):
    llm = tiny(with_scales(tiny_llama, tmp_path, scales), platform=platform, kv_cache_dtype="fp8")
    # Most cases are within 1e-6, but one key that rounds the other way costs a mean of 0.001.
    assert errors(llm, rounding(tiny_llama, *expected), PROMPT, decode=5).mean() < 0.002
    assert errors(llm, reference_model(tiny_llama), PROMPT).mean() > 0.02
    assert not [record for record in caplog.records if record.name.startswith("core")]


def test_it_holds_twice_the_tokens(tiny_llama):
    sizes = [
        tiny(tiny_llama, kv_cache_dtype=dtype, kv_cache_memory_bytes="1M")
        ._engine.scheduler.cache.allocators[0]
        .size
        for dtype in ("auto", "fp8")
    ]
    assert sizes[1] // 2 == sizes[0]


def test_a_fnuz_platform_doubles_the_scales(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(ReferencePlatform, "quantization", Capabilities("e4m3fnuz"))
    folder = with_scales(tiny_llama, tmp_path, {"k_scale": K, "v_scale": V})
    llm = tiny(folder, platform="reference", kv_cache_dtype="fp8")
    model = rounding(tiny_llama, 2 * K, 2 * V, torch.float8_e4m3fnuz)
    assert errors(llm, model, PROMPT).mean() < 0.002


@pytest.mark.parametrize(
    ("scale", "message"), [([1.0, 2.0], "has the shape"), (0.0, "be positive")]
)
def test_a_bad_scale_matters_only_to_an_fp8_cache(tiny_llama, tmp_path, scale, message):
    folder = with_scales(tiny_llama, tmp_path, {"k_scale": scale})
    assert (
        errors(tiny(folder, platform="reference"), reference_model(tiny_llama), PROMPT).mean()
        < 0.004
    )
    with pytest.raises(StartupError, match=f"k_scale.* {message}"):
        tiny(folder, platform="reference", kv_cache_dtype="fp8")
