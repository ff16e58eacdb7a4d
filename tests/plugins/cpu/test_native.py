"""The native kernels against their ops, for each instruction set that this processor runs."""

import os
import subprocess
import sys

import pytest
import torch

from core import ops
from core.attention import (
    AdvanceSpec,
    BlockIndexSpec,
    CacheSpec,
    GatedNormSpec,
    IndexSpec,
    advance,
    attention,
    block_indexer,
    causal_conv,
    gated_delta_rule,
    gated_rms_norm,
    indexer,
    mla,
    ssm_scan,
)
from core.testing import check_kernel, check_platform
from core.weights import Packing, Weight, pack_bits
from core.weights.noise import random_weight
from core_cpu import abi, launch, library, linear, panels, rowwise, sampling
from tests.plugins.cpu import emulation
from tests.plugins.cpu.specs import (
    F32,
    attention_spec,
    conv_spec,
    delta_rule_spec,
    latent_spec,
    scan_spec,
)
from tests.support import step_ops
from tests.support.processes import is_idle, wait_for

ELEMENTS = [F32, "float16", "bfloat16"]


MXFP4 = Packing("e2m1", "e8m0", (1, 32))
QUANTIZED = [
    Packing("e4m3fn", F32),
    Packing("e4m3fn", F32, (128, 128)),
    MXFP4,
    *(Packing(e, "float16") for e in ("e1m0", "e2m0", "e2m1", "e2m2", "e2m3", "e3m3", "e5m1")),
    *(Packing(e, F32, (1, 128)) for e in ("e3m2", "e4m3", "e7m4")),
]
PACKINGS = [*map(Packing, ELEMENTS), *QUANTIZED]

CASES = [
    *((ops.linear, ops.LinearSpec(F32, 141, 1601, each, True)) for each in PACKINGS),
    *((ops.linear, ops.LinearSpec(F32, n, 5, Packing("bfloat16"), False)) for n in (1, 600)),
    *((ops.embedding, ops.EmbeddingSpec(F32, 77, 147, each)) for each in PACKINGS),
    *((ops.grouped_linear, ops.LinearSpec(F32, 77, 147, each, False)) for each in PACKINGS),
    (ops.grouped_linear, ops.LinearSpec(F32, 77, 147, MXFP4, False, expert_bias=True)),
    (ops.head_linear, ops.HeadLinearSpec(F32, 3, 40, 24, Packing("bfloat16"))),
    (ops.lora, ops.LoraSpec(F32, 71, (77, 5, 40), 7, F32)),
    (ops.lora, ops.LoraSpec(F32, 24, (9,), 16, "bfloat16", matrices=3)),
    (ops.lora, ops.LoraSpec(F32, 147, (70, 70), 5, "float16", matrices=8, top_k=3)),
    (ops.route, ops.RouteSpec(F32, 64, 6)),
    (ops.route, ops.RouteSpec(F32, 160, 6, groups=8, top_groups=3, scale=16)),
    (ops.route, ops.RouteSpec(F32, 256, 8, "sigmoid", True, 8, 4, 2, norm=1, scale=2.5)),
    (ops.route, ops.RouteSpec(F32, 16, 4, norm=2)),
    *((op, ops.MixtureSpec(F32, 71, 9, 3)) for op in (ops.dispatch, ops.combine)),
    (advance, AdvanceSpec("int32", 48)),
    *step_ops.CASES,
    (ops.lookup, ops.LookupSpec("int32", 2, 5, 7)),
    (mla, latent_spec(18, 144, 10, "float16")),
    (mla, latent_spec(2, 24, 16, "float8_e4m3fn", sparse=True)),
    *(
        (indexer, IndexSpec(F32, 18, 24, 2048, CacheSpec((("key", 1, 24),), dtype, 16)))
        for dtype in ("float16", "float8_e4m3fn")
    ),
    *(
        (
            block_indexer,
            BlockIndexSpec(F32, 3, 24, *blocks, CacheSpec((("key", 1, 24),), dtype, 16)),
        )
        for blocks, dtype in (((128, 16, 1), "float16"), ((10, 3, 0), "float8_e4m3fn"))
    ),
    (attention, attention_spec(18, 1, 24, "float16", page_size=48, block_size=128, top_blocks=16)),
    (attention, attention_spec(6, 2, 24, "float8_e4m3fn", block_size=16, top_blocks=3)),
    *((op, ops.QKNormSpec(F32, (71, 24), (142, 96))) for op in (ops.square_sums, ops.qk_norm)),
    (ops.layer_norm, ops.NormSpec(F32, 24, heads=3)),
    (ops.rms_norm, ops.NormSpec(F32, 71)),
    (ops.layer_norm, ops.NormSpec(F32, 71, bias=True)),
    *((ops.rope, ops.RopeSpec(F32, 4, 2, 48, 36, each)) for each in (False, True)),
    *(
        (ops.activation, ops.ActivationSpec(F32, kind, 71, gated))
        for kind in ("silu", "gelu", "gelu_tanh", "relu", "relu2")
        for gated in (False, True)
    ),
    (ops.activation, ops.ActivationSpec(F32, "silu", 71, True, swiglu=ops.Swiglu(7.0, 1.702, 1.0))),
    (ops.gated_mul, ops.GateSpec(F32, "identity", 71, "tensor")),
    (ops.gated_mul, ops.GateSpec(F32, "sigmoid", 71, "token")),
    *((ops.gated_mul, ops.GateSpec(F32, kind, 71)) for kind in ("gelu_tanh", "sigmoid")),
    (ops.soft_cap, ops.SoftCapSpec(F32, 50257)),
    *((gated_rms_norm, GatedNormSpec(F32, 3, 71, first)) for first in (False, True)),
    (causal_conv, conv_spec(5, 2, bias=False)),
    (causal_conv, conv_spec(531, 4, bias=True)),
    (gated_delta_rule, delta_rule_spec(1, 2, 128, 128)),
    (gated_delta_rule, delta_rule_spec(2, 6, 19, 41)),
    (ssm_scan, scan_spec(1, 2, 128, 64)),
    (ssm_scan, scan_spec(2, 6, 19, 41)),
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
    (attention, attention_spec(8, 1, 64, "float16", window=128, sinks=True)),
    (attention, attention_spec(2, 1, 256, "float8_e4m3fn", soft_cap=50.0)),
    (attention, attention_spec(2, 1, 512, "float16", shared_kv=True)),
    (attention, attention_spec(4, 2, 32, "float16", window=20, two_way=True, write_only=True)),
    (
        attention,
        attention_spec(6, 2, 24, "float16", window=100, chunked=True, sinks=True, soft_cap=5.0),
    ),
]


def one_case_of_each_op():
    """The last case of each op, which is the one that uses the most options."""
    return {op.name: (op, spec) for op, spec in CASES}.values()


def matrix():
    """By default every case runs on the best instruction set, and one of each op on the others."""
    best, *others = library.instruction_sets()
    for isa in (best, *others, *emulation.BUILDS):
        for op, spec in CASES:
            default = isa == best or (isa in others and (op, spec) in one_case_of_each_op())
            marks = [] if default else [pytest.mark.full]
            yield pytest.param(isa, op, spec, marks=marks, id=f"{isa}-{op.name}-{spec}")


@pytest.mark.parametrize(("isa", "op", "spec"), list(matrix()), indirect=["isa"])
def test_a_kernel_matches_its_op(isa, op, spec):
    # The cpu platform would start the best build's thread pool, which the fixture has done.
    check_kernel(op, spec, "cpu", platform="reference")


@pytest.mark.trials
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


def test_the_soft_cap_is_accurate_for_small_and_large_logits(isa):
    logits = torch.logspace(-6, 4, 4000) * torch.tensor([[1], [-1]])
    expected = (logits.double() / 30).tanh() * 30
    assert ((rowwise.soft_cap(logits, 30.0) - expected) / expected).abs().max() < 5e-7
    assert rowwise.soft_cap(torch.tensor([[torch.inf, -torch.inf]]), 30.0).tolist() == [[30, -30]]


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
