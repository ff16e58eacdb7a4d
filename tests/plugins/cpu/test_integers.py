"""The kernels for integer weights and 4-bit floats: exact in fp32, and on integer units."""

import pytest
import torch
from msgspec.structs import replace

from core import ops
from core.testing import check_kernel
from core.weights import Packing, Weight, pack_bits, permuted
from core.weights.noise import random_weight
from core_cpu import linear, panels
from tests.plugins.cpu.specs import F32

Q8_0 = Packing("int8", "float16", (1, 32))
Q4_K = Packing("uint4", "int8", (1, 32), offset="additive", outer="float16", outer_group=256)
AWQ = Packing("uint4", "float16", (1, 128), offset="zero_point")
NVFP4 = Packing("e2m1", "e4m3fn", (1, 16), outer=F32)
PACKINGS = [
    Q8_0,
    Q4_K,
    AWQ,
    NVFP4,
    replace(AWQ, permuted=True),
    replace(Q4_K, element="uint5"),
    replace(Q4_K, element="uint2", block=(1, 16)),
    Packing("int6", "int8", (1, 16), outer="float16", outer_group=256),
    Packing("int3", "int8", (1, 16), outer="float16", outer_group=48),
    Packing("uint5", "float16", (1, 32), offset="additive"),
    Packing("uint8", "bfloat16", (1, 96), offset="zero_point"),
    Packing("int7", F32, (8, 64)),
    Packing("int8", F32),
    Packing("e2m1", "e8m0", (1, 32)),
]


@pytest.fixture(params=["dot products", "widening"])
def units(request, isa, monkeypatch):
    """Run with the build's int8 dot product, and then as on a processor without one."""
    if request.param == "widening":
        monkeypatch.setattr(linear, "int8_units", lambda: "")


def rounded(x):
    """x as the kernels round it, in float64."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(-1, keepdim=True)
    codes = (blocks * (torch.tensor(127.0) / peaks)).round()
    return (codes.double() * peaks / 127).flatten(1)[:, : x.shape[1]]


def uneven(rows, width):
    """Inputs whose size differs from block to block and from row to row."""
    sizes = torch.randn(rows, -(-width // 32)).exp().repeat_interleave(32, dim=1)
    return torch.randn(rows, width) * sizes[:, :width]


def assert_near(actual, expected):
    assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_weights_are_decoded_exactly_and_multiplied_in_fp32(isa, packing):
    weight = random_weight(packing, 77, 1003, 1, torch.manual_seed(0))
    packed, values = panels.repack_integers(weight), weight.dequantize(slice(None), torch.float32)
    x, bias = uneven(30, 1003), torch.randn(77)
    whole = linear.linear(x, packed, bias)
    assert_near(whole, x.double() @ values.double().T + bias)
    for rows in (1, 2, 13):
        assert torch.equal(linear.linear(x[-rows:], packed, bias), whole[-rows:])
    if not packing.permuted:
        ids = torch.tensor([0, 18, 76])
        assert torch.equal(linear.embedding(ids, packed, None), values[ids])


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_int8_inputs_are_rounded_by_block_and_do_not_depend_on_their_batch(units, packing):
    weight = random_weight(packing, 77, 1003, 1, torch.manual_seed(0))
    packed, values = panels.repack_integers(weight), weight.dequantize(slice(None), torch.float64)
    x, bias = uneven(131, 1003), torch.randn(77)
    order = slice(None) if weight.order is None else weight.order[0]
    whole = linear.int8_linear(x, packed, bias)
    assert_near(whole, rounded(x[:, order]) @ values[:, order].T + bias)
    for rows in (1, 2, 3, 8, 65):
        assert torch.equal(linear.int8_linear(x[-rows:], packed, bias), whole[-rows:])


@pytest.mark.parametrize("element", [*(f"int{bits}" for bits in range(2, 9)), "uint8", "e2m1"])
def test_no_sum_of_extreme_codes_saturates(units, element):
    weight = Weight.empty(Packing(element, F32), 1 << Packing(element, F32).bits, 64)
    codes = torch.arange(weight.outputs)[:, None].expand(-1, 64)
    weight.data.copy_(pack_bits(codes, weight.packing.bits))
    weight.scales.fill_(1)
    x = torch.tensor([[127.0], [-127.0]]).expand(-1, 64)
    expected = x @ weight.dequantize(slice(None), torch.float32).T
    assert torch.equal(linear.int8_linear(x, panels.repack_integers(weight), None), expected)


def test_a_row_of_zeros_gives_zeros_and_a_nan_spoils_only_its_own_row(units):
    weight = panels.repack_integers(random_weight(Q4_K, 40, 256, 1, torch.manual_seed(0)))
    x = torch.randn(5, 256)
    x[0], x[1], x[2, 77], x[3, 5] = 0, 1e-42, torch.nan, torch.inf
    out = linear.int8_linear(x, weight, None)
    assert out[:2].abs().max() < 1e-30
    assert not out[2:4].isfinite().any()
    assert torch.equal(out[4:], linear.int8_linear(x[4:], weight, None))


@pytest.mark.parametrize("packing", [Q4_K, NVFP4, replace(AWQ, permuted=True)], ids=str)
def test_each_expert_has_its_own_matrix_order_and_bias(units, packing):
    stack = random_weight(packing, 40, 288, 1, torch.manual_seed(0), stack=4)
    packed, values = panels.repack_integers(stack), stack.dequantize(slice(None), torch.float64)
    x, bias, offsets = uneven(75, 288), torch.randn(4, 40), torch.tensor([0, 1, 1, 70, 75])
    exact = linear.grouped_linear(x, packed, offsets, bias)
    int8 = linear.int8_grouped_linear(x, packed, offsets, bias)
    for expert in (0, 2, 3):
        rows, matrix = slice(*offsets[expert : expert + 2]), values.chunk(4)[expert]
        order = slice(None) if stack.order is None else stack.order[expert]
        assert_near(exact[rows], x[rows].double() @ matrix.T + bias[expert])
        assert_near(int8[rows], rounded(x[rows][:, order]) @ matrix[:, order].T + bias[expert])


def test_a_permuted_shard_takes_an_input_narrower_than_itself():
    whole = random_weight(replace(AWQ, permuted=True), 40, 512, 1, torch.manual_seed(0))
    packing = replace(whole.packing, block=(1, permuted.shard_group(128)))
    width = permuted.shard_width(whole.packing, 512, 256)
    packed = panels.repack(permuted.shard(whole, slice(256, 512), packing, width))
    x = torch.randn(3, 256).sign()
    expected = x @ whole.dequantize(slice(None), torch.float32)[:, 256:].T
    for multiply in (linear.linear, linear.int8_linear):
        assert_near(multiply(x, packed, None), expected)
        with pytest.raises(ValueError, match="last dimension of 256"):
            multiply(x[:, :255], packed, None)


@pytest.mark.parametrize("provider", ["cpu", "cpu-int8"])
@pytest.mark.parametrize("packing", [Q4_K, NVFP4, replace(AWQ, permuted=True)], ids=str)
def test_the_kernels_pass_their_trials(provider, packing):
    spec = ops.LinearSpec(F32, 141, 640, packing, False, rounded=provider == "cpu-int8")
    check_kernel(ops.linear, spec, provider)
    check_kernel(ops.grouped_linear, spec, provider)
    if not packing.permuted:
        check_kernel(ops.embedding, ops.EmbeddingSpec(F32, 77, 640, packing), provider)
        check_kernel(ops.head_linear, ops.HeadLinearSpec(F32, 3, 40, 64, packing), "cpu")


@pytest.mark.parametrize("packing", [*PACKINGS, Packing("e4m3fn", "e8m0", (1, 32))], ids=str)
def test_a_repacked_weight_keeps_its_size(packing):
    weight = random_weight(packing, 64, 1536, 1, torch.manual_seed(0))
    held = sum(tensor.nbytes for tensor in panels.repack(weight).tensors().values())
    assert held == packing.nbytes(64, 1536) or packing.block[0] > 1
