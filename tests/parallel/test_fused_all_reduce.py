"""The fusion of all-reduce, residual and norm: its trial over real ranks, and models on it."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from core import SamplingParams, ops
from core.engine.group_trials import try_on_all_ranks
from core.engine.meta_model import MetaModel
from core.engine.rendezvous import Rendezvous, open_store
from core.kernels.selection import fitting_kernels
from core.layers import Block, GatedMLP, RMSNorm
from core.layers.fused_sums import pair_sums_with_norms
from core.loading.source import describe_without_download
from core.parallel.layout import ParallelLayout
from core.plugins import Registry
from core.weights import Activations
from tests.parallel import peer_doubles
from tests.parallel.test_equivalence import PARAMS, PROMPTS, assert_same, ranks
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.families import DEEPSEEK
from tests.support.gpus import emulated, emulating
from tests.support.oracle import scored, tiny

full = pytest.mark.full
BF16, FUSED = "bfloat16", "all_reduce_rms_norm"
BLOCK_FP8 = Activations("e4m3fnuz", 128)


@pytest.fixture
def library(tmp_path, monkeypatch, install_plugin):
    """Installs the double that a target's kernel needs, and returns the settings that choose it."""

    def install(target, *change):
        if target.startswith("sm"):
            install_plugin("symmetric", peer_doubles.SYMMETRIC_MEMORY)
            return {"kernel": {FUSED: "symm_mem"}}
        peer_doubles.install_aiter(tmp_path / "aiter-site", *change)
        monkeypatch.syspath_prepend(tmp_path / "aiter-site")
        return {"kernel": {FUSED: "aiter"}}

    return install


def site_of(spec):
    return ops.Site(ops.all_reduce_rms_norm, spec)


def faults(target, spec, **settings):
    """Each rank's verdict. Threads stand for the ranks, and their trial processes are real."""
    platform, registry, server = (
        emulated(target, **settings),
        Registry.discover(),
        open_store("127.0.0.1"),
    )

    def judge(rank):
        store = open_store("127.0.0.1", server.port)
        rendezvous = Rendezvous(ParallelLayout(1, spec.ranks, 1, 1), rank, store, "127.0.0.1")
        (verdict,) = try_on_all_ranks(rendezvous, [site_of(spec)], registry, platform).values()
        return verdict.fault

    with ThreadPoolExecutor(spec.ranks) as pool:
        return list(pool.map(judge, range(spec.ranks)))


@pytest.mark.parametrize(
    ("target", "spec"),
    [
        pytest.param(target, ops.AllReduceNormSpec(*fields), marks=full, id=f"{target} {fields}")
        for target, *fields in [
            ("gfx942", BF16, 7168, 2, BLOCK_FP8),
            ("gfx950", "float16", 6144, 2, Activations("e4m3fn")),
            ("gfx950", BF16, 16384, 2, Activations("e4m3fn", 128)),  # too wide to quantise in aiter
            ("sm_90", BF16, 8192, 4, None, True),
        ]
    ],
)
def test_a_kernel_passes_on_every_path_up_to_its_fallback(library, target, spec):
    settings = library(target) | {"max_num_batched_tokens": 1400}
    assert faults(target, spec, **settings) == [None] * spec.ranks


SUM = "    return sum(part.float() for part in parts)"


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (f"    if dist.get_rank(): os.abort()\n    time.sleep(600)\n{SUM}", "on rank 1.*SIGABRT"),
        pytest.param("    return 2 * x.float()", "differs from the reference", marks=full),
        pytest.param(f"{SUM} * (1 + dist.get_rank() / 2048)", "differs.*shaped \\[\\]", marks=full),
    ],
    ids=["one crashes while the other hangs", "no peer is read", "ranks round differently"],
)
def test_a_fault_that_only_several_ranks_show_sets_the_kernel_aside(library, change, fault):
    settings = library("gfx942", SUM, change) | {"max_num_batched_tokens": 8}
    first, second = faults("gfx942", ops.AllReduceNormSpec(BF16, 512, 2), **settings)
    assert first == second
    assert re.search(fault, first)


@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("gfx942", (BF16, 7168, 6)),
        ("gfx942", (BF16, 256, 2)),
        ("gfx942", (BF16, 4096, 2, None, True)),
        ("gfx942", ("float32", 4096, 2)),
        ("gfx90a", (BF16, 4096, 2)),
    ],
)
def test_what_a_library_lacks_is_never_offered_to_it(library, target, fields):
    platform = emulated(target, **library(target))
    assert not fitting_kernels(
        site_of(ops.AllReduceNormSpec(*fields)), Registry.discover(), platform
    )


PLAIN = """
from core.plugins import Kernel, hookimpl

@hookimpl
def core_kernels():
    load = "core.ops:all_reduce_rms_norm"
    yield Kernel("all_reduce_rms_norm", "plain", load, platforms=("cpu",), capturable=False)
"""


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("glm-5.2", "tp2 ep"),
        pytest.param("qwen3.5-moe", "tp2 pp2", marks=full),
        pytest.param("minimax-m3", "tp2", marks=full),
    ],
)
def test_norms_that_take_over_the_sums_match_one_rank(install_plugin, family, flags):
    install_plugin("plain", PLAIN)
    start = partial(tiny, hub.saved(family), dtype="float32", max_num_seqs=4)
    expected = start().generate(PROMPTS, PARAMS)
    with start(kernel={FUSED: "plain"}, **ranks(flags)) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), expected)


@full
@pytest.mark.parametrize(("target", "model_type"), [("sm_90", "deepseek_v3"), ("gfx942", "llama")])
def test_two_emulated_ranks_match_one(library, tmp_path, target, model_type):
    """In fp32 on torch's library. aiter has only 16 bits, and there it also quantises."""
    exact, config = target.startswith("sm"), DEEPSEEK if model_type == "deepseek_v3" else {}
    folder = hub.saved("deepseek-v3")
    if not exact:
        wide = {"hidden_size": 512, "distributions": {"*_proj*": (0, 0.04), "lm_head*": (0, 0.04)}}
        plain = checkpoints.write(tmp_path / "plain", model_type, torch.bfloat16, **config | wide)
        folder, _ = q.convert(plain, tmp_path, q.BLOCK_FP8, lambda _: q.block_fp8)
    settings = emulating(target) | {"max_num_seqs": 1, "max_num_batched_tokens": 8}
    settings |= {"dtype": "float32" if exact else BF16}
    prompt = checkpoints.random_tokens(12)
    forced = {"max_tokens": 3, "logit_bias": {5: 100}, "logprobs": 0, "prompt_logprobs": 0}
    (expected,) = tiny(folder, **settings).generate(prompt, SamplingParams(**forced))
    with tiny(folder, tensor_parallel_size=2, **settings | library(target)) as llm:
        (found,) = llm.generate(prompt, SamplingParams(**forced))
    error = (scored(found) - scored(expected)).abs()
    print(f"largest {error.max():.1e}, mean {error.mean():.1e}")
    assert error.max() < 4e-5 if exact else error.mean() < 0.1


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("llama", 2),
        ("glm-5.2", 4),
        ("minimax-m2", 2),
        ("minimax-m3", 3),
        ("gpt-oss", 2),
        ("qwen3.5-moe", 3),
    ],
)
def test_every_sum_but_the_last_is_offered_to_its_norm(family, layers):
    platform, registry = emulated("sm_90", model=str(hub.saved(family))), Registry.discover()
    source = describe_without_download(platform.settings, registry)
    groups = ParallelLayout(1, 2, 1, 1).groups()
    modules = MetaModel.build(source, platform, registry, groups).planned.model.modules()
    assert sum(bool(m._with_sum) for m in modules if isinstance(m, RMSNorm)) == 2 * layers - 1


def test_a_subclass_with_a_forward_of_its_own_keeps_its_sum():
    class Squashed(GatedMLP):
        def forward(self, x):
            return super().forward(x).tanh()

    blocks = [
        Block(8, 1e-6, nn.Identity(), kind(8, 8, "silu")) for kind in (Squashed, GatedMLP) * 2
    ]
    pair_sums_with_norms(blocks)
    assert [bool(block.input_layernorm._summands) for block in blocks] == [
        False,
        False,
        True,
        False,
    ]
