"""Every Triton kernel against its op, in the interpreter."""

import math
import mmap
from dataclasses import replace

import pytest
import torch

from core import ops
from core.attention import (
    Batch,
    Cache,
    DeltaRuleSpec,
    attention,
    gated_delta_rule,
)
from core.attention.recurrent_trial import state_batch
from core.testing import check_kernel
from core.weights import Packing
from tests.plugins.triton_kernels.cases import (
    BF16,
    CASES,
    F32,
    INDEXER,
    QUICK,
    SPARSE_MLA,
    grouped,
    name,
    recurrent,
)
from tests.support.gpus import emulated, shorten_attention_trials


@pytest.fixture(autouse=True)
def _poison_fresh_memory():
    """Whatever a kernel reads without writing it first is NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def is_slow(case):
    """Whether the interpreter takes seconds over it, and a quicker case has the same paths."""
    heavy = case[1].heavy or case[1] in (ops.experts, ops.lora)
    return heavy and case not in QUICK


@pytest.mark.parametrize(
    ("target", "op", "spec"),
    [pytest.param(*c, id=name(c), marks=[pytest.mark.full] * is_slow(c)) for c in CASES],
)
def test_a_kernel_matches_its_op(target, op, spec):
    check_kernel(op, spec, "triton", emulate=target)


@pytest.mark.parametrize("case", [SPARSE_MLA, INDEXER], ids=name)
def test_a_slow_kernel_on_a_shorter_context(monkeypatch, case):
    shorten_attention_trials(monkeypatch)
    test_a_kernel_matches_its_op(*case)


def test_sampling_draws_what_the_reference_draws_from_a_flat_distribution():
    """The trial's logits have a few likely tokens. Here every cut falls among thousands."""
    emulated("sm_90")
    from core_triton.kernels.sampling import sample

    generator = torch.manual_seed(0)
    logits = (torch.randn(12, 9000, generator=generator) * 8).round() / 4  # so that many tie
    logits[:, ::7] = -torch.inf
    controls = torch.tensor([[1.5, 0.3, 1e-4] * 4, [0, 0, 700, 3000] * 3, [0.9, 0] * 6, [0] * 12])
    inputs = (logits, *controls, torch.arange(12) << 40, torch.arange(12).int())
    assert sample(*inputs).tolist() == ops.sample(*inputs).tolist()
    logits[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None]
    assert all(0 <= token < 9000 for token in sample(*inputs).tolist())


def test_a_chunk_of_equal_keys_stores_the_right_state_at_each_edge():
    """Equal keys that never decay are the worst case for inverting a chunk's matrix."""
    platform, spec = emulated("sm_90"), recurrent(DeltaRuleSpec, F32, 1, 1, 16, 16)
    from core_triton.kernels.recurrent import GatedDeltaRule

    def run(backend):
        samples, slots = ops.Samples(spec, platform), {0: 1, 62: 2, 63: 3, 64: 4, 129: 5}
        batch, states = state_batch(samples, ((0, 130, slots),)), torch.zeros(6, 1, 1, 256)
        q, v = samples.normal(2, 130, 1, 16)
        gates, none = torch.full((130, 1), 9.0), torch.zeros(1)
        backend.prepare(batch)
        cache = Cache({"state": states}, {})
        return backend(batch, cache, q, torch.ones_like(q), v, gates, gates, none, none), states

    ours, expected = run(GatedDeltaRule(spec)), run(gated_delta_rule.reference(spec))
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)
    assert not ours[1][0].any()


def untouched(*shape):
    """More than 2^31 bytes, of which only those that are written take memory."""
    assert math.prod(shape) > 2**31
    return torch.frombuffer(mmap.mmap(-1, math.prod(shape)), dtype=torch.uint8).view(shape)


def test_a_cache_of_more_than_two_billion_elements():
    platform, spec = emulated("sm_90"), grouped(BF16, 4, 2, 64, "float8_e4m3fn")
    from core_triton.kernels.attention import PagedAttention

    def attend(backend, page, cache):
        samples, at = ops.Samples(spec, platform), torch.arange(9).int()
        ints = [samples.tensor(each) for each in ([0, 9], [9], [0], [[page]])]
        batch = Batch(at, at, page * 16 + at, *ints)
        backend.prepare(batch)
        tensors = {name: cache().view(torch.float8_e4m3fn) for name in "kv"}
        inputs = (samples.normal(9, heads, 64) for heads in (4, 2, 2))
        return backend(batch, Cache(tensors, {"k": 1, "v": 1}), *inputs)

    ours = attend(PagedAttention(spec), 1 << 20, lambda: untouched((1 << 20) + 1, 2, 16, 64))
    expected = attend(attention.reference(spec), 0, lambda: torch.zeros(1, 16, 2, 64).byte())
    torch.testing.assert_close(ours, expected, atol=0.02, rtol=0.02)


def test_experts_of_more_than_two_billion_elements():
    packing = Packing("e4m3fn", "float32", (128, 128))
    samples = ops.Samples(ops.Spec(BF16), emulated("gfx90a"))
    from core_triton.kernels.linear import multiply
    from core_triton.kernels.routing import Alignment

    last, x, count = samples.weight(packing, 128, 256), samples.normal(2, 256), (1 << 16) + 1
    data = untouched(count * 128, 256)
    data[-128:] = last.data
    stack = replace(last, data=data, scales=last.scales.repeat(count, 1), stack=count)
    alignment = Alignment(samples.tensor([0, 1]), samples.tensor([[count - 1, 0, 2]]))
    ours = multiply(x, stack, 0, routed=(alignment, 16))
    torch.testing.assert_close(ours, ops.linear(x, last, None), atol=0.02, rtol=0.02)
