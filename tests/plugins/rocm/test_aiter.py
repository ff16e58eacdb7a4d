"""aiter's kernels compete, and only their trials admit them."""

import sys
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from msgspec.structs import replace

from core import ops
from core.attention import mla
from core.errors import StartupError
from core.kernels.compatibility import trial_sizes, unsupported_reason
from core.kernels.selection import choose_kernels
from core.plugins import Registry
from core.testing import check_kernel
from core.weights import Packing
from tests.plugins.rocm import aiter_double
from tests.plugins.triton_kernels.cases import BF16, F16, FN, FNUZ, GPT_OSS, MX, MX4, fp8, latent
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import DEEPSEEK
from tests.support.gpus import emulated, emulating, providers, shorten_attention_trials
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
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 8)
    widths |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    plain = checkpoints.write(
        folder / "plain", "deepseek_v3", torch.bfloat16, **DEEPSEEK | widths | heads
    )
    return q.convert(plain, folder, q.BLOCK_FP8, lambda _: q.block_fp8)


def choice(target, op, spec):
    site = ops.Site(op, spec)
    site.unless.add(None)
    return choose_kernels([site], Registry.discover(), emulated(target))[0]


def declared(op):
    return next(k for k in Registry.discover().kernels if k.name == f"{op.name}=aiter")


def assert_serves(llm, r1, monkeypatch):
    model, prompt = reference_model(r1[1]), checkpoints.random_tokens(60)
    ours = errors(llm, model, prompt, decode=12)
    monkeypatch.setattr(Registry, "kernels", ())
    plain = tiny(r1[0], **SETTINGS)
    assert ours.mean() < 0.6  # on this checkpoint, the reference ops are off by 0.45
    assert ours.mean() < 1.5 * errors(plain, model, prompt, decode=12).mean()


@pytest.mark.full
def test_it_passes_its_trials_and_serves(aiter, r1, monkeypatch):
    aiter()
    llm = tiny(r1[0], **SETTINGS)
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
    llm = tiny(r1[0], kernel={"mla": "reference"}, **SETTINGS)
    assert "experts=aiter is set aside" in caplog.text
    assert "cannot import name 'fused_moe'" in caplog.text
    assert {("experts", "core_triton"), ("linear", "core_rocm")} <= providers(llm)
    assert_serves(llm, r1, monkeypatch)


WRONG_SCALE = ("sm_scale = sm_scale or ", "sm_scale = ")


@pytest.mark.parametrize("change", [(), WRONG_SCALE])
def test_its_mla_on_a_short_context(aiter, monkeypatch, change):
    shorten_attention_trials(monkeypatch)
    aiter(*change)
    with pytest.raises(AssertionError, match="differs from") if change else nullcontext():
        check_kernel(mla, latent(BF16, 8, (512, 64), BF16), "aiter", emulate="gfx942")


@pytest.mark.full
def test_a_wrong_softmax_scale_is_rejected(aiter, monkeypatch):
    aiter(*WRONG_SCALE)
    monkeypatch.setenv("CORE_KERNEL", "mla=aiter")
    with pytest.raises(StartupError, match="mla=aiter failed its trial: differs from"):
        choice("gfx942", mla, latent(BF16, 8, (512, 64), BF16))


@pytest.mark.parametrize(("target", "element"), [("gfx942", FNUZ), ("gfx950", FN)])
def test_its_mla_is_offered_exactly_what_it_has_kernels_for(aiter, target, element):
    aiter()
    from aiter.mla import mla_decode_fwd

    def has_kernel(spec):
        width, index = spec.latent_dim + spec.rope_dim, torch.arange(2).int()
        q = torch.zeros(1, spec.heads, width, dtype=getattr(torch, spec.dtype))
        cache = torch.zeros(1, 1, 1, width, dtype=getattr(torch, spec.cache.dtype))
        out = q[..., : spec.latent_dim].clone()
        try:
            mla_decode_fwd(q, cache, out, index, index, index, index[1:], 1)
        except (AssertionError, RuntimeError):
            return False
        return True

    platform, kernel = emulated(target), declared(mla)
    heads, widths = (4, 8, 16, 32, 48, 64, 96, 128), ((512, 64), (256, 64))
    caches = (BF16, F16, f"float8_{element}")
    specs = [latent(*each) for each in product((BF16, F16), heads, widths, caches)]
    offered = [spec for spec in specs if not unsupported_reason(kernel, spec, platform)]
    assert offered == [spec for spec in specs if has_kernel(spec)]
    assert len(offered) == 4 + (target == "gfx950")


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
    spec = ops.ExpertsSpec(BF16, 256, 128, 4, 2, "silu", packing, packing)
    check_kernel(ops.experts, spec, "aiter", emulate=target)


PLAIN = ops.ExpertsSpec(BF16, 128, 128, 8, 1, "silu", Packing(BF16), Packing(BF16))


@pytest.mark.parametrize(
    ("target", "changes", "reason"),
    [
        ("gfx90a", {}, "no kernels for gfx90a"),
        ("gfx942", dict.fromkeys(("gate_up", "down"), replace(MX, activations=MX4)), "gfx950"),
        ("gfx950", {"bias": True}, "bias"),
        ("gfx950", {"swiglu": GPT_OSS["swiglu"]}, "swiglu"),
        ("gfx950", {"gated": False}, "gated"),
        ("gfx950", {"kind": "relu2"}, "relu2"),
    ],
)
def test_its_experts_are_not_offered_what_they_lack(aiter, target, changes, reason):
    aiter()
    spec = replace(PLAIN, **changes)
    assert reason in unsupported_reason(declared(ops.experts), spec, emulated(target))


def test_a_fault_at_one_of_its_tuned_sizes_fails_the_trial(aiter):
    aiter(
        "    return (each * gains", "    gains *= 1 + (8 < len(x) <= 16)\n    return (each * gains"
    )
    assert {2, 4, 16, 32} <= set(trial_sizes(declared(ops.experts), PLAIN, emulated("gfx942")))
    with pytest.raises(AssertionError, match="differs from"):
        check_kernel(ops.experts, PLAIN, "aiter", emulate="gfx942")
