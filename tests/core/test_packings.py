"""Integer, offset, two-level and permuted packings: values, shards and compatibility."""

from dataclasses import replace

import pytest
import torch

from core import ops
from core.errors import StartupError
from core.kernels.compatibility import newer_features
from core.loading.older_formats import OriginalPackings
from core.parallel import Group, Share, shares
from core.plugins import packing_features
from core.weights import Capabilities, Packing, Part, Weight, WeightFormat, pack_bits, unpack_bits
from core.weights.matrix import plan_matrices
from core.weights.noise import random_weight

TWO_LEVEL = {"outer": "float16", "outer_group": 256}
PACKINGS = [
    Packing("int8", "float32"),
    Packing("int4", "bfloat16", (1, 32)),
    Packing("uint3", "float16", offset="zero_point"),
    Packing("uint4", "float16", (1, 128), offset="zero_point"),
    Packing("uint4", "float16", (1, 128), offset="zero_point", permuted=True),
    Packing("int3", "float16", (1, 32), permuted=True),
    Packing("uint5", "float16", (1, 32), offset="additive"),
    Packing("uint4", "int8", (1, 32), offset="additive", **TWO_LEVEL),
    Packing("int6", "int8", (1, 16), **TWO_LEVEL),
    Packing("e2m1", "e4m3fn", (1, 16), outer="float32"),
]
each_packing = pytest.mark.parametrize("packing", PACKINGS, ids=str)


def sample(packing, outputs=6, inputs=512, seed=0, stack=1):
    generator = torch.Generator().manual_seed(seed)
    return random_weight(packing, outputs, inputs, 0.02, generator, stack)


class InMemory(WeightFormat):
    """A format over whole weights, which insists on aligned windows."""

    checkpoint = None

    def __init__(self, **weights):
        self.weights = weights

    def plan(self, part):
        return self.weights[part.module].packing

    def column_order(self, part):
        return self.weights[part.module].order[0]

    def read(self, part, packing, window):
        weight, start = self.weights[part.module], window.columns.start
        out = Weight.empty(packing, *window.shape)
        for name, target in out.tensors().items():
            group = packing.outer_group if "outer" in name else packing.block[1]
            first, rest = divmod(start * packing.bits, 8) if name == "data" else (0, 0)
            if name != "data" and group:
                first, rest = divmod(start, group)
            assert not rest
            rows = slice(None) if name == "order" else window.rows
            target.copy_(weight.tensors()[name][rows, first : first + target.shape[1]])
        return out


def load(format, parts, stack=1):
    matrices = plan_matrices(parts, format, None, Capabilities(), stack)
    return [matrix.load(format, None, stack) for matrix in matrices]


@each_packing
def test_a_weight_is_its_formula(packing):
    weight = sample(packing, 3, stack=2)
    codes = unpack_bits(weight.data, packing.bits, 512).tolist()
    values, expected = packing.element_type.values.tolist(), torch.zeros(6, 512)
    tables = {name: each.float().tolist() for name, each in weight.tensors().items()}
    for row in range(6):
        for column in range(512):
            inner, outer = (column // (n or 512) for n in (packing.block[1], packing.outer_group))
            scale = tables["scales"][row][inner]
            offset = tables["offsets"][row][inner] if packing.offset else 0
            scale *= tables["outer_scales"][row][outer] if packing.outer else 1
            offset *= tables["outer_offsets"][row][outer] if "outer_offsets" in tables else 1
            offset *= -scale if packing.offset == "zero_point" else 1
            at = int(tables["order"][row // 3][column]) if packing.permuted else column
            expected[row, at] = values[codes[row][column]] * scale + offset
    torch.testing.assert_close(weight.dequantize(slice(None), torch.float32), expected)
    assert 0.01 < expected.std() < 0.06
    one = sample(packing)
    assert packing.nbytes(6, 512) == sum(each.nbytes for each in one.tensors().values())


def test_a_signed_integer_is_stored_with_a_bias():
    data = pack_bits(torch.tensor([[0, 7, 8, 15]]), 4)
    weight = Weight(Packing("int4", "float32"), 1, 4, data, torch.tensor([[0.5]]))
    assert weight.dequantize(slice(None), torch.float32).tolist() == [[-4, -0.5, 0, 3.5]]


@each_packing
@pytest.mark.parametrize(("ranks", "unit"), [(2, 32), (3, 64), (8, 96)])
def test_shards_sum_to_the_whole_product_whatever_their_padding_is_fed(packing, ranks, unit):
    whole = sample(packing)
    format, x, total = InMemory(a=whole), torch.randn(3, 512), torch.zeros(3, 6)
    for rank in range(ranks):
        share = shares.split(512, unit, Group(rank, ranks))
        (weight,) = load(format, [Part("a", 6, 512, column_share=share)])
        own = torch.randn(3, share.width)
        own[:, : len(share)] = x[:, share.span]
        total += ops.linear(own, weight, None)
    torch.testing.assert_close(total, ops.linear(x, whole, None))


@each_packing
def test_fused_parts_keep_their_own_scales_and_pad_with_zeros(packing):
    first = sample(packing)
    second = replace(sample(packing, seed=1), order=first.order)
    parts = [Part(name, 6, 512, row_share=Share(2, 6, 5, 1)) for name in "ab"]
    (fused,) = load(InMemory(a=first, b=second), parts)
    rows = [each.dequantize(slice(2, 6), torch.float32) for each in (first, second)]
    expected = torch.cat([rows[0], torch.zeros(1, 512), rows[1], torch.zeros(1, 512)])
    assert torch.equal(fused.dequantize(slice(None), torch.float32), expected)


def test_parts_in_different_orders_fuse_only_as_different_experts():
    weights = {name: sample(PACKINGS[4], seed=seed) for seed, name in enumerate("ab")}
    format, parts = InMemory(**weights), [Part(name, 6, 512) for name in weights]
    expected = torch.cat([each.dequantize(slice(None), torch.float32) for each in weights.values()])
    for stack, count in ((1, 2), (2, 1)):
        loaded = [
            each.dequantize(slice(None), torch.float32) for each in load(format, parts, stack)
        ]
        assert len(loaded) == count
        assert torch.equal(torch.cat(loaded), expected)
    with pytest.raises(StartupError, match="a and b read one input"):
        load(format, parts * 2, stack=2)


@each_packing
def test_older_kernels_and_formats_are_not_offered_it(packing):
    features = set(newer_features(ops.LinearSpec("float32", 6, 512, packing, False)))
    assert features
    assert features <= set(packing_features("packing"))
    source = OriginalPackings(InMemory(a=sample(packing)), "older")
    with pytest.raises(StartupError, match="the plugin of -q older does not know"):
        source.plan(Part("a", 6, 512))
