"""aiter's kernels compete, and only their trials admit them."""

import sys
from contextlib import nullcontext

import pytest
import torch
from msgspec.structs import replace

from core import ops
from core.attention import mla
from core.errors import StartupError
from core.kernels.selection import choose_kernels
from core.plugins import Registry
from core.testing import check_kernel
from core.weights import Packing
from tests.plugins.rocm import aiter_double
from tests.plugins.triton_kernels.cases import BF16, FNUZ, MX, MX4, fp8, latent
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import DEEPSEEK
from tests.support.gpus import emulated, emulating, providers
from tests.support.oracle import errors, reference_model, tiny

SETTINGS = emulating("gfx942") | {"max_num_seqs": 2, "max_num_batched_tokens": 32}


@pytest.fixture
def aiter(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site := tmp_path / "site")
    yield lambda *change: aiter_double.install(site, *change)
    for name in [name for name in sys.modules if name.startswith(("aiter", "core_rocm.aiter"))]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r1")
    widths = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16)
    plain = checkpoints.write(
        folder / "plain", "deepseek_v3", torch.bfloat16, **DEEPSEEK | widths | heads
    )
    return q.convert(plain, folder, q.BLOCK_FP8, lambda _: q.block_fp8)


def choice(target, op, spec):
    site = ops.Site(op, spec)
    site.unless.add(None)
    return choose_kernels([site], Registry.discover(), emulated(target))[0]


def assert_serves(llm, r1, monkeypatch):
    model, prompt = reference_model(r1[1]), checkpoints.random_tokens(60)
    ours = errors(llm, model, prompt, decode=12)
    monkeypatch.setattr(Registry, "kernels", ())
    plain = tiny(r1[0], kv_cache_dtype="fp8", **SETTINGS)
    assert ours.mean() < 1.5 * errors(plain, model, prompt, decode=12).mean()


@pytest.mark.full
def test_it_passes_its_trials_and_serves(aiter, r1, monkeypatch):
    aiter()
    llm = tiny(r1[0], kv_cache_dtype="fp8", **SETTINGS)
    assert {op for op, home in providers(llm) if home == "core_rocm"} == {
        "experts",
        "linear",
        "mla",
    }
    assert_serves(llm, r1, monkeypatch)
    assert llm._engine.model_runner.graph_runner._captures


@pytest.mark.full
def test_a_missing_name_costs_only_its_own_kernel(aiter, r1, caplog, monkeypatch):
    aiter("def fused_moe", "def fused_moe_v2")
    llm = tiny(r1[0], kv_cache_dtype="fp8", kernel={"mla": "reference"}, **SETTINGS)
    assert "experts=aiter is set aside" in caplog.text
    assert "cannot import name 'fused_moe'" in caplog.text
    assert {("experts", "core_triton"), ("linear", "core_rocm")} <= providers(llm)
    assert_serves(llm, r1, monkeypatch)


WRONG_SCALE = ("sm_scale = sm_scale or ", "sm_scale = ")


@pytest.mark.parametrize("change", [(), WRONG_SCALE])
def test_its_mla_on_a_short_context(aiter, monkeypatch, change):
    aiter(*change)
    monkeypatch.setattr("core.attention.trial._STEPS", ((40, 1, 3), (1, 1, 1)))
    with pytest.raises(AssertionError, match="differs from") if change else nullcontext():
        check_kernel(mla, latent(BF16, 16, (32, 8), f"float8_{FNUZ}"), "aiter", emulate="gfx942")


@pytest.mark.full
def test_a_wrong_softmax_scale_is_rejected(aiter, monkeypatch):
    aiter(*WRONG_SCALE)
    monkeypatch.setenv("CORE_KERNEL", "mla=aiter")
    with pytest.raises(StartupError, match="mla=aiter failed its trial: differs from"):
        choice("gfx942", mla, latent(BF16, 16, (32, 8), BF16))


@pytest.mark.parametrize(
    ("target", "packing"),
    [
        ("gfx942", Packing(BF16)),
        ("gfx942", fp8(FNUZ, (128, 128))),
        ("gfx950", replace(MX, activations=MX4)),
    ],
    ids=str,
)
def test_its_experts_get_the_layouts_that_it_reads(aiter, target, packing):
    aiter()
    spec = ops.ExpertsSpec(BF16, 256, 128, 8, 2, "silu", packing, packing)
    assert choice(target, ops.experts, spec).provider == "aiter"


def test_it_does_not_compete_on_gfx90a(aiter):
    aiter()
    spec = ops.ExpertsSpec(BF16, 128, 128, 8, 1, "silu", *[Packing(BF16)] * 2)
    assert "no kernels for gfx90a" in choice("gfx90a", ops.experts, spec).losers["aiter"]
