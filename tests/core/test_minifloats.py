"""Codes, rounding and scales, against torch's dtypes, ml_dtypes and exact arithmetic."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from core.weights import Minifloat, Packing, Weight, pack_bits, quantize, unpack_bits
from core.weights.matrix import to_fnuz

KNOWN = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
}
SPLITS = [f"e{e}m{bits - 1 - e}" for bits in range(2, 8) for e in range(1, min(6, bits))]
ALL = sorted({*KNOWN, *SPLITS, "e4m3", "e7m4"})


def probes(element):
    """Every value, every tie, both neighbours of each tie, and values beyond the range."""
    grid = element.values[element.values.isfinite()].unique()
    ties = (grid[1:] + grid[:-1]) / 2
    near = [ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])]
    return torch.cat([grid, ties, *near, grid[[0, -1]] * 1e6])


@pytest.mark.parametrize("name", KNOWN)
def test_against_ml_dtypes(name):
    element, codes = (
        Minifloat.named(name),
        np.arange(1 << Minifloat.named(name).bits, dtype=np.uint8),
    )
    np.testing.assert_array_equal(element.values, codes.view(KNOWN[name]).astype(np.float32))
    x = probes(element)
    expected = x.clamp(-element.maximum, element.maximum).numpy().astype(KNOWN[name])
    np.testing.assert_array_equal(element.encode(x), expected.view(np.uint8))


@pytest.mark.parametrize("name", ALL)
def test_every_code_means_what_an_ieee_float_with_those_bits_does(name):
    """The processor decodes the same fields as an fp64's, subnormals too, but for the bias."""
    element = Minifloat.named(name)
    codes, sign = np.arange(1 << element.bits, dtype=np.uint64), element.bits - 1
    wide = (codes >> sign << 63) | (codes & ((1 << sign) - 1)) << (52 - element.mantissa)
    bias = 2 ** (element.exponent - 1) - (0 if name.endswith("fnuz") else 1)
    finite = element.values.isfinite().numpy()
    assert (~finite).sum() == {"": 0, "fn": 2, "fnuz": 1}[element.suffix]
    expected = wide.view(np.float64) * 2.0 ** (1023 - bias)
    np.testing.assert_array_equal(element.values.numpy()[finite], expected[finite])


@pytest.mark.parametrize("name", [*SPLITS, "e4m3"])
def test_rounding_is_to_the_nearest_code_then_the_even_one(name):
    element = Minifloat.named(name)
    positive = [Fraction(value) for value in element.values[: 1 << (element.bits - 1)].tolist()]
    x = probes(element).abs().unique()
    expected = [
        min(range(len(positive)), key=lambda code: (abs(positive[code] - Fraction(v)), code % 2))
        for v in x.tolist()
    ]
    assert element.encode(x).tolist() == expected


def test_the_documented_maxima():
    names = ("e1m0", "e2m0", "e2m1", "e2m2", "e2m3", "e3m3", "e4m3fn", "e4m3fnuz")
    assert [Minifloat.named(name).maximum for name in names] == [2, 4, 6, 7, 7.5, 30, 448, 240]


@given(st.sampled_from([*range(2, 9), 12]), st.lists(st.integers(0, 4095), min_size=1, max_size=70))
def test_a_row_is_one_little_endian_number(bits, numbers):
    codes = [number % (1 << bits) for number in numbers]
    whole = sum(code << (i * bits) for i, code in enumerate(codes))
    packed = pack_bits(torch.tensor([codes]), bits)
    assert bytes(packed[0].tolist()) == whole.to_bytes(-(-len(codes) * bits // 8), "little")
    assert unpack_bits(packed, bits, len(codes))[0].tolist() == codes
    if bits <= 8:  # whole words of bytes take a quicker path
        rows = torch.tensor([codes * 8, codes[::-1] * 8])
        assert torch.equal(pack_bits(rows.byte(), bits), pack_bits(rows, bits))


@pytest.mark.parametrize(
    "packing",
    [
        Packing("e4m3fn", "float32"),
        Packing("e2m1", "e8m0", (1, 32)),
        Packing("e2m3", "float16"),
        Packing("e5m1", "float16"),
        Packing("e7m4", "float32", (1, 128)),
    ],
    ids=str,
)
def test_zero_tiny_and_huge_rows_with_a_ragged_last_group(packing):
    values = torch.randn(4, 141, generator=torch.manual_seed(0))
    values *= torch.tensor([0, 1e-5, 1, 1e4])[:, None]
    values[2, -1] = 50
    restored = quantize(values, packing).dequantize(slice(None), torch.float32)
    step = values.abs().amax(1, keepdim=True) / 2 ** (packing.minifloat.mantissa + 1)
    assert ((restored - values).abs() <= step).all()


def test_what_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        quantize(torch.tensor([[1, torch.inf]]), Packing("e2m1", "float16"))


def test_all_256_bytes_convert_to_fnuz():
    codes = torch.arange(256, dtype=torch.uint8)[None]
    converted = to_fnuz(
        Weight(Packing("e4m3fn", "float32"), 1, 256, codes, torch.tensor([[0.3]]), 5)
    )
    expected = codes.view(torch.float8_e4m3fn).float() * 0.3
    by_torch = converted.data.view(torch.float8_e4m3fnuz).float() * converted.scales
    finite = expected.isfinite()
    assert finite.sum() == 254
    assert by_torch.isfinite().all()
    assert torch.equal(by_torch[finite], expected[finite])
    assert torch.equal(converted.dequantize(slice(None), torch.float32), by_torch)
    assert converted.input_scale == 10
