"""aiter's kernels compete, and only their trials admit them."""

import sys
from contextlib import nullcontext
from importlib import import_module
from itertools import product

import pytest
import torch
from msgspec.structs import replace

from core import SamplingParams, ops
from core.attention import attention, mla
from core.errors import StartupError
from core.kernels.compatibility import trial_sizes, unsupported_reason
from core.kernels.messages import Verdict
from core.kernels.selection import adopt_kernels, choose_kernels
from core.plugins import Registry
from core.testing import check_kernel
from core.weights import Packing
from core_rocm.aiter import mla_mode
from tests.plugins.rocm import aiter_double
from tests.plugins.triton_kernels.cases import (
    BF16,
    F16,
    FN,
    FNUZ,
    GPT_OSS,
    MX,
    MX4,
    fp8,
    grouped,
    latent,
)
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


@pytest.mark.full
def test_replayed_steps_on_its_mla_and_its_flash_attention_equal_the_references(
    aiter, tmp_path, monkeypatch, always_draft
):
    """Drafts over an fp8 cache, mixed steps and an expanded prefill, with both at one site."""
    aiter()
    shape = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16)
    shape |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 1}
    folder = checkpoints.write(tmp_path / "r1", "deepseek_v3", torch.bfloat16, **DEEPSEEK | shape)
    settings = SETTINGS | {"max_num_batched_tokens": 72, "kv_cache_dtype": "fp8"}
    prompts = [checkpoints.random_tokens(66), checkpoints.random_tokens(11, seed=1)]
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)

    def answers(llm):
        return [output.outputs[0] for output in llm.generate(prompts, params)]

    expected = answers(tiny(folder, kernel={"mla": "reference"}, enforce_eager=True, **settings))

    def both_for_mla(sites, registry, platform, *_):
        decided = {c.site.name: c.decision for c in choose_kernels(sites, registry, platform)}
        decided |= {site.name: "aiter aiter_flash" for site in sites if site.op is mla}
        return adopt_kernels(sites, registry, platform, decided)

    monkeypatch.setattr("core.kernels.trials.TrialRunner.judge", lambda *_: Verdict())
    monkeypatch.setattr("core.engine.agreement.choose_kernels", both_for_mla)
    drafts = {"method": "ngram", "num_speculative_tokens": 1}
    llm = tiny(folder, speculative_config=drafts, **settings)
    assert {(2, 2), 16} <= set(llm._engine.model_runner.graph_runner.shapes_to_warm())
    decodes = calls_of(monkeypatch, "mla", "mla_decode_fwd")
    prefills = calls_of(monkeypatch, "flash", "flash_attn_varlen_func")
    for ours, theirs in zip(answers(llm), expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=0.1)
    assert prefills
    assert not decodes  # which were all replayed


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
def test_its_mla_is_given_only_what_it_has_kernels_for(aiter, target, element):
    aiter()
    platform, kernel = emulated(target), declared(mla)
    from aiter.mla import find_kernel

    def has_kernel(spec, mode, queries):
        q = torch.zeros(1, spec.heads, dtype=getattr(torch, spec.dtype))
        try:
            find_kernel(q, q.to(getattr(torch, spec.cache.dtype)), mode == "persistent", queries)
        except RuntimeError:
            return False
        return (spec.latent_dim, spec.rope_dim) == (512, 64)

    heads, widths = (4, 8, 16, 32, 48, 64, 96, 128), ((512, 64), (256, 64))
    caches = (BF16, F16, f"float8_{element}")
    specs = [latent(*each) for each in product((BF16, F16), heads, widths, caches)]
    offered = [spec for spec in specs if not unsupported_reason(kernel, spec, platform)]
    assert offered == [
        s for s in specs if has_kernel(s, "split", 1) or has_kernel(s, "persistent", 1)
    ]
    assert len(offered) == 7 + 6
    for spec, queries in product(offered, range(1, 7)):
        mode = mla_mode(spec, target, queries)
        assert has_kernel(spec, mode, queries) if mode else queries > 4 or spec.heads == 8


def calls_of(monkeypatch, module, name):
    """The keywords of each call of one of aiter's functions, by a module of ours."""
    module, calls = import_module(f"core_rocm.aiter.{module}"), []
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(k) or real(*a, **k))
    return calls


@pytest.mark.parametrize(("heads", "cache"), [(16, f"float8_{FNUZ}"), (32, BF16)])
def test_its_persistent_mla_serves_an_fp8_cache_and_drafts(aiter, monkeypatch, heads, cache):
    steps = [{0: 17, 1: 1}, {0: 3, 1: 3}, {0: 4, 1: 4}, {1: 1, 0: 2}, {0: 3, 1: 3}, {0: 5}]
    monkeypatch.setattr("core.attention.trial._schedule", lambda *_: ([0, 0], steps))
    aiter()
    emulated("gfx942")
    calls = calls_of(monkeypatch, "mla", "mla_decode_fwd")
    check_kernel(mla, latent(BF16, heads, (512, 64), cache), "aiter", emulate="gfx942")
    assert ["work_meta_data" in each for each in calls] == [True, True, cache != BF16, True]


@pytest.mark.parametrize(
    ("op", "spec"),
    [
        (attention, grouped(BF16, 4, 2, 32, f"float8_{FNUZ}", rotary_dim=16)),
        (mla, latent(BF16, 2, (40, 8), BF16, head=(8, 16))),
    ],
    ids=["attention", "mla"],
)
def test_its_flash_attention_serves_prefills_in_pieces(aiter, monkeypatch, op, spec):
    steps = [{2: 9, 0: 275, 1: 1}, {1: 1, 2: 12, 0: 60}]
    monkeypatch.setattr("core.attention.trial._schedule", lambda *_: ([0, 0, 0], steps))
    aiter()
    emulated("gfx942")
    calls = calls_of(monkeypatch, "flash", "flash_attn_varlen_func")
    check_kernel(op, spec, "aiter_flash", emulate="gfx942")
    assert [each["causal"] for each in calls] == [True] * 4 + [False, True]


@pytest.mark.parametrize("change", [(), ("(1, len(x_scale))", "x_scale.stride()")])
def test_its_preshuffled_multiply_gets_its_scales_by_columns(aiter, change):
    aiter(*change)
    spec = ops.LinearSpec(BF16, 144, 256, fp8(FNUZ, (128, 128)), True)
    with pytest.raises(AssertionError, match="differs from") if change else nullcontext():
        check_kernel(ops.linear, spec, "aiter_preshuffled", emulate="gfx942")


def test_its_experts_skip_those_of_other_ranks(aiter):
    aiter()
    packing = fp8(FNUZ, (128, 128))
    spec = ops.ExpertsSpec(BF16, 128, 128, 3, 2, "silu", packing, packing, partial=True)
    check_kernel(ops.experts, spec, "aiter_ep", emulate="gfx942")
    assert "aiter_ep" in unsupported_reason(declared(ops.experts), spec, emulated("gfx942"))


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
