"""A token's result has the same bits in any batch, and however its request is cut into steps."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from core import ops
from core.attention import Batch, Cache, GatedNormSpec
from core.weights import Packing
from core.weights.noise import random_weight
from core_cpu import abi, attention, linear, panels, recurrent, rowwise
from tests.plugins.cpu.specs import F32, attention_spec, conv_spec, delta_rule_spec, scan_spec


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_spans(length, seed):
    """Cuts a request into chunks, decodes and runs of drafts."""
    choose, ends = random.Random(seed).choice, [0]
    while ends[-1] < length:
        ends.append(min(length, ends[-1] + choose([1, 1, 2, 3, 13, length // 5])))
    return list(pairwise(ends))


def empty_cache(backend, pages):
    dtype, shapes = getattr(torch, backend.spec.cache.dtype), backend.page_shapes()
    tensors = {name: torch.zeros(pages, *shape, dtype=dtype) for name, shape in shapes.items()}
    return Cache(tensors, dict.fromkeys(tensors, 1.0))


def state_batch(*requests):
    """Each request is its initial slot, and a slot for each of its tokens."""
    unused = ints([0])
    slots = ints([slot for _, slots in requests for slot in slots])
    starts = ints([0, *accumulate(len(slots) for _, slots in requests)])
    initial = ints([initial for initial, _ in requests])
    return Batch(unused, unused, slots, starts, unused, unused, unused, initial)


# The backend, the shapes of one token's inputs, and those of the weights.
RECURRENT = {
    "conv": (recurrent.CausalConv(conv_spec(531, 4, True)), [(531,)], [(4, 531), (531,)]),
    "delta_rule": (
        recurrent.GatedDeltaRule(delta_rule_spec(2, 4, 19, 41)),
        [(2, 19), (2, 19), (4, 41), (4,), (4,)],
        [(4,), (4,)],
    ),
    "scan": (
        recurrent.SelectiveScan(scan_spec(2, 4, 19, 41)),
        [(4, 41), (2, 19), (2, 19), (4,)],
        [(4,), (4,), (4,)],
    ),
}


@pytest.mark.parametrize("op", RECURRENT)
def test_a_recurrent_request_may_be_cut_anywhere_and_may_reject_drafts(isa, op):
    backend, token_shapes, weight_shapes = RECURRENT[op]
    torch.manual_seed(0)
    length, cache = 90, empty_cache(backend, 5)
    inputs = [torch.randn(length, *shape) for shape in token_shapes]
    weights = [-torch.rand(shape) / 4 for shape in weight_shapes]
    whole = backend(state_batch((0, [0] * length)), cache, *inputs, *weights)

    slot = 0
    for step, (start, stop) in enumerate(random_spans(length, seed=1)):
        # Another request's three tokens come first, and two drafts that are rejected come last.
        kept = 1 + step // 2 % 2  # so that every other step overwrites its initial slot
        batch = state_batch((4, [0, 0, 4]), (slot, [0] * (stop - start - 1) + [kept, 3, 0]))
        padded = [torch.cat([x[:3] * 2, x[start:stop], -x[:2]]) for x in inputs]
        assert torch.equal(backend(batch, cache, *padded, *weights)[3:-2], whole[start:stop])
        slot = kept
    assert not cache.tensors["state"][0].any()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 40, "sinks": True},
        {"window": 300, "soft_cap": 2.0},
        {"window": 100, "chunked": True, "sinks": True},
    ],
    ids=str,
)
def test_attention_may_be_cut_anywhere_and_reads_no_page_out_of_reach(isa, options):
    spec = attention_spec(6, 2, 24, "float16", **options)
    backend, length, window = attention.PagedAttention(spec), 560, spec.cache.window
    torch.manual_seed(0)
    q, k, v = torch.randn(length, 10, 24).split([6, 2, 2], dim=1)
    sinks = [torch.randn(6)] if spec.sinks else []
    released = length // 16

    def attend(spans):
        cache, table = empty_cache(backend, released + 1), ints([range(released)])
        for tensor in cache.tensors.values():
            tensor[released] = torch.nan
        for start, stop in spans:
            oldest = start // window * window if spec.chunked else max(0, start + 1 - window)
            table[0, : oldest // 16] = released
            at = ints(range(start, stop))
            batch = Batch(at, at, at, ints([0, len(at)]), ints([stop]), ints([0]), table)
            yield backend(batch, cache, q[start:stop], k[start:stop], v[start:stop], *sinks)

    (whole,) = attend([(0, length)])
    assert torch.equal(torch.cat([*attend(random_spans(length, seed=2))]), whole)


def test_an_elementwise_kernel_treats_every_row_alike(isa):
    torch.manual_seed(0)
    x, gate, weight = torch.randn(9, 142) * 4, torch.randn(9, 142) * 4, torch.randn(142)
    kernels = [
        lambda x, _: rowwise.soft_cap(x, 3.0),
        lambda x, _: rowwise.activation(x, "silu", True, ops.Swiglu(7.0, 1.702, 1.0)),
        lambda x, g: rowwise.gated_rms_norm(x, g, weight, 1e-6, GatedNormSpec(F32, 2, 71, True)),
        *(lambda x, g, kind=kind: rowwise.gated_mul(x, g, kind) for kind in abi.ACTIVATIONS),
    ]
    for kernel in kernels:
        alone = [kernel(*row) for row in zip(x.split(1), gate.split(1), strict=True)]
        assert torch.equal(torch.cat(alone), kernel(x, gate))


def test_each_expert_adds_its_own_bias_whatever_its_load(isa):
    packing = Packing("e2m1", "e8m0", (1, 32))
    weight = panels.repack(random_weight(packing, 77, 800, 1, torch.manual_seed(0), stack=3))
    x, bias = torch.randn(30, 800), torch.randn(3, 77)
    for expert in range(3):
        for rows in (1, 5, 30):
            offsets = ints([0] * (expert + 1) + [rows] * (3 - expert))
            expected = linear.grouped_linear(x, weight, offsets.sign() * 30)[:rows] + bias[expert]
            assert torch.equal(linear.grouped_linear(x[:rows], weight, offsets, bias), expected)
