"""The native kernels against their ops, for each instruction set that this processor runs."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from core import ops
from core.attention import (
    AdvanceSpec,
    AttentionSpec,
    CacheSpec,
    IndexSpec,
    LatentSpec,
    advance,
    attention,
    indexer,
    mla,
)
from core.plugins import Registry
from core.testing import check_kernel, check_platform
from core.weights import Packing, Weight, pack_bits
from core.weights.noise import random_weight
from core_cpu import abi, launch, library, linear, panels, sampling
from tests.plugins.cpu import emulation
from tests.support.processes import is_idle, wait_for

F32 = "float32"
ELEMENTS = [F32, "float16", "bfloat16"]


def attention_spec(heads, kv_heads, width, dtype, page_size=16, window=None):
    cache = CacheSpec((("k", kv_heads, width), ("v", kv_heads, width)), dtype, page_size, window)
    return AttentionSpec(F32, heads, kv_heads, width, width**-0.5, cache)


def latent_spec(heads, latent, rope, dtype, sparse=False):
    cache = CacheSpec((("latent", 1, latent), ("rope", 1, rope)), dtype, 7)
    return LatentSpec(F32, heads, latent, rope, 0.11, sparse, cache)


QUANTIZED = [
    Packing("e4m3fn", F32),
    Packing("e4m3fn", F32, (128, 128)),
    Packing("e2m1", "e8m0", (1, 32)),
    *(Packing(e, "float16") for e in ("e1m0", "e2m0", "e2m1", "e2m2", "e2m3", "e3m3", "e5m1")),
    *(Packing(e, F32, (1, 128)) for e in ("e3m2", "e4m3", "e7m4")),
]
PACKINGS = [*map(Packing, ELEMENTS), *QUANTIZED]

CASES = [
    *((ops.linear, ops.LinearSpec(F32, 141, 1601, each, True)) for each in PACKINGS),
    *((ops.linear, ops.LinearSpec(F32, n, 5, Packing("bfloat16"), False)) for n in (1, 600)),
    *((ops.embedding, ops.EmbeddingSpec(F32, 77, 147, each)) for each in PACKINGS),
    *((ops.grouped_linear, ops.LinearSpec(F32, 77, 147, each, False)) for each in PACKINGS),
    (ops.head_linear, ops.HeadLinearSpec(F32, 3, 40, 24, Packing("bfloat16"))),
    (ops.route, ops.RouteSpec(F32, 64, 6)),
    (ops.route, ops.RouteSpec(F32, 160, 6, groups=8, top_groups=3, scale=16)),
    (ops.route, ops.RouteSpec(F32, 256, 8, "sigmoid", True, 8, 4, 2, norm=1, scale=2.5)),
    (ops.route, ops.RouteSpec(F32, 16, 4, norm=2)),
    *((op, ops.MixtureSpec(F32, 71, 9, 3)) for op in (ops.dispatch, ops.combine)),
    (advance, AdvanceSpec("int32", 48)),
    (ops.lookup, ops.LookupSpec("int32", 2, 5, 7)),
    (mla, latent_spec(18, 144, 10, "float16")),
    (mla, latent_spec(2, 24, 16, "float8_e4m3fn", sparse=True)),
    *(
        (indexer, IndexSpec(F32, 18, 24, 2048, CacheSpec((("key", 1, 24),), dtype, 16)))
        for dtype in ("float16", "float8_e4m3fn")
    ),
    (ops.layer_norm, ops.NormSpec(F32, 24, heads=3)),
    (ops.rms_norm, ops.NormSpec(F32, 71)),
    (ops.layer_norm, ops.NormSpec(F32, 71, bias=True)),
    *((ops.rope, ops.RopeSpec(F32, 4, 2, 48, 36, each)) for each in (False, True)),
    *(
        (ops.activation, ops.ActivationSpec(F32, kind, 71, gated))
        for kind in ("silu", "gelu", "gelu_tanh", "relu")
        for gated in (False, True)
    ),
    *(
        (op, ops.LogitsSpec(F32, size))
        for op in (ops.penalize, ops.sample, ops.logprobs)
        for size in (301, 50257)
    ),
    (attention, attention_spec(9, 3, 64, "float16")),
    (attention, attention_spec(9, 3, 64, "float8_e4m3fn")),
    (attention, attention_spec(2, 2, 10, F32, page_size=48)),
    (attention, attention_spec(14, 1, 80, "bfloat16", window=300)),
    (attention, attention_spec(2, 1, 16, "float16", window=5)),
]


@pytest.fixture(scope="module")
def emulated_neon(tmp_path_factory):
    with emulation.build_neon(tmp_path_factory.mktemp("neon")) as process:
        yield emulation.Remote(process)


@pytest.fixture(scope="module")
def emulated_avx512(tmp_path_factory):
    with emulation.build_avx512(tmp_path_factory.mktemp("avx512")) as process:
        yield emulation.Remote(process)


EMULATED = [pytest.param(f"emulated_{name}", marks=pytest.mark.full) for name in ("neon", "avx512")]


@pytest.fixture(params=[*library.instruction_sets(), *EMULATED])
def isa(request, monkeypatch):
    if request.param.startswith("emulated"):
        build = request.getfixturevalue(request.param)
        replacements = {"launch": build.launch, "native": lambda: build}
    else:
        build = import_module(f"core_cpu._{request.param}")
        build.start_threads(3)
        replacements = {"native": lambda: build}
    kernels = Registry.discover().kernels
    homes = {kernel.load.partition(":")[0] for kernel in kernels if kernel.provider == "cpu"}
    for module in [launch, panels, *map(import_module, homes)]:
        for name in replacements.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, replacements[name])


@pytest.mark.parametrize(("op", "spec"), CASES, ids=lambda each: getattr(each, "name", str(each)))
def test_a_kernel_matches_its_op(isa, op, spec):
    check_kernel(op, spec, "cpu", platform="reference")  # which leaves the build's threads alone


def test_the_platform_conforms():
    check_platform("cpu", strict_kernels=True)


@pytest.mark.parametrize("packing", QUANTIZED, ids=str)
def test_every_finite_code_is_decoded_exactly(isa, packing):
    values = packing.minifloat.values
    codes = values.isfinite().nonzero()[:, 0].repeat(67)[None, :4500]  # at every bit offset
    weight = Weight.empty(packing, 1, codes.shape[1])
    weight.data.copy_(pack_bits(codes, packing.bits))
    weight.scales.fill_(127 if packing.scale == "e8m0" else 1)
    assert torch.equal(
        linear.embedding(torch.tensor([0]), panels.repack(weight), None), values[codes]
    )


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_a_row_does_not_depend_on_the_tile_it_falls_in(isa, packing):
    weight = panels.repack(random_weight(packing, 150, 1700, 1, torch.manual_seed(0)))
    x, bias = torch.randn(200, 1700), torch.randn(150)
    whole = linear.linear(x, weight, bias)
    for rows in [*range(1, 27), 97]:
        assert torch.equal(linear.linear(x[-rows:], weight, bias), whole[-rows:])


@pytest.mark.parametrize("element", ["float16", "bfloat16", "float8_e4m3fn"])
def test_the_cache_rounds_as_torch_does_and_saturates(isa, element):
    dtype = getattr(torch, element)
    codes = torch.arange(1 << 16).to(torch.int16).view(dtype).float().unique()
    grid = codes[codes.abs() < 1e30].sort().values
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.cat([grid, ties, ties.nextafter(grid[1:]), torch.tensor([1e6, -1e6])])
    width = -(-len(values) // 16) * 16
    keys, cached = torch.zeros(2, 16, width, dtype=dtype)
    slot, code = torch.zeros(1, dtype=torch.int32), abi.ELEMENTS[element]
    layout = (1, len(values), 16, 1, 1)
    launch.launch("write_cache", keys, cached, code, values, 0, values, 0, slot, 1, *layout)
    limit = torch.finfo(dtype).max
    assert torch.equal(
        cached[0, : len(values)].float(), values.clamp(-limit, limit).to(dtype).float()
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_sampling_survives_logits_that_are_not_numbers(isa, value):
    logits = torch.full((2, 301), value)
    controls = torch.tensor([[0, 1], [5, 5], [0.5, 0.5], [0, 0]])
    tokens = sampling.sample(logits, *controls, torch.tensor([1, 2]), torch.tensor([1, 2]).int())
    top_ids = sampling.logprobs(logits, tokens, 3)[2]
    assert all(0 <= token < 301 for token in [*tokens, *top_ids.flatten()])


def test_a_tensor_of_the_wrong_width_is_an_error_and_not_a_crash():
    weight = panels.repack(Weight(Packing(F32), 8, 8, torch.eye(8)))
    with pytest.raises(ValueError, match="last dimension of 8"):
        linear.linear(torch.ones(2, 4), weight, None)


POOL = """
import sys
from core import SamplingParams
from core_cpu.library import native
from tests.support.oracle import tiny
(output,) = tiny(sys.argv[1]).generate([*range(3, 300)], SamplingParams(seed=0, logprobs=0))
print(native().thread_count(), output.outputs[0].cumulative_logprob, flush=True)
input()
"""


@pytest.mark.full
def test_threads_follow_affinity_change_no_bit_and_sleep_when_idle(tiny_llama):
    def run(**options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", POOL, tiny_llama], **pipes, **options
        ) as child:
            threads, logprob = child.stdout.readline().split()
            wait_for(lambda: is_idle(child.pid), seconds=20)
            child.communicate("\n")
        return int(threads), logprob

    one = run(preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
    five = run(env=os.environ | {"CORE_CPU_THREADS": "5"})
    assert (one[0], five[0]) == (1, 5)
    assert one[1] == five[1]
