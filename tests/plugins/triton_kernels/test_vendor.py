"""torch's multiplies that exist only on a GPU, over doubles.

Each double first makes its call on fake CUDA tensors, so torch's own checks of shapes, strides and
dtypes apply. It adds those of aten/src/ATen/native/cuda/ScaledBlas.cpp and of cuBLASLt.
"""

from itertools import product

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from core import ops
from core.kernels.compatibility import unsupported_reason
from core.plugins import Registry
from core.testing import check_kernel
from core.weights import Packing
from core_triton import device
from tests.plugins.triton_kernels.cases import BF16, F16, F32, FN, FNUZ, MX, fp8
from tests.support.gpus import emulated


def checked(real, compute):
    def double(*args, **options):
        def fake(x):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

        with FakeTensorMode():
            fake_args, fake_options = tree_map_only(torch.Tensor, fake, (args, options))
            dtype = real(*fake_args, **fake_options).dtype
        return compute(*args, **options).to(dtype)

    return double


def by_rows(a, b, a_scales, b_scales, bias, out_dtype):
    gpu = device.current.gpu
    assert a.dtype == b.dtype == getattr(torch, f"float8_{gpu.fp8}")
    assert out_dtype == torch.bfloat16 or (out_dtype == torch.float16 and not gpu.amd)
    assert bias is None or bias.dtype == out_dtype
    return a.float() @ b.float() * a_scales * b_scales + (0 if bias is None else bias)


def by_blocks(a, b, a_scales, a_kind, b_scales, b_kind, output_dtype):
    kinds = functional.ScalingType
    assert (a_kind, b_kind) == (kinds.BlockWise1x128, kinds.BlockWise128x128)
    assert device.current.gpu.target == "sm_90"
    assert len(a) % 4 == 0, "CUBLAS_STATUS_NOT_SUPPORTED"
    b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * b_scales)


@pytest.fixture
def on_a_gpu(monkeypatch):
    mm = checked(torch.mm, lambda a, b, out_dtype: a.float() @ b.float())
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch, "_scaled_mm", checked(torch._scaled_mm, by_rows))
    monkeypatch.setattr(functional, "scaled_mm", checked(functional.scaled_mm, by_blocks))
    monkeypatch.setattr("core_triton.plugin._needs_device", lambda *_: None)


@pytest.mark.parametrize(
    ("target", "dtype", "packing"),
    [
        ("sm_89", F16, fp8(FN)),
        ("gfx942", BF16, fp8(FNUZ, scale="static")),
        ("sm_90", BF16, fp8(FN, (128, 128), "power_of_two")),
    ],
    ids=str,
)
def test_scaled_multiplies_match_the_op(on_a_gpu, target, dtype, packing):
    spec = ops.LinearSpec(dtype, 256, 512, packing, True)
    check_kernel(ops.linear, spec, "scaled_mm", emulate=target)


def test_the_routers_multiply_matches_its_op(on_a_gpu):
    spec = ops.LinearSpec(BF16, 17, 64, Packing(BF16), True)
    check_kernel(ops.linear_fp32, spec, "torch", emulate="sm_90")


@pytest.mark.parametrize(("target", "count"), [("sm_90", 10), ("sm_100", 8), ("gfx950", 4)])
def test_scaled_multiplies_are_offered_only_what_torch_takes(on_a_gpu, target, count):
    from core_triton.vendor import scaled_linear

    platform = emulated(target)
    (kernel,) = (k for k in Registry.discover().kernels if k.name == "linear=scaled_mm")
    packings = (fp8(FN), fp8(FN, (128, 128)), fp8(FN, (64, 128)), Packing(FN, F32), MX)
    every = product((BF16, F16, F32), (40, 144, 256), (72, 384, 1024), packings)
    specs = [ops.LinearSpec(*each, False) for each in every]
    offered = [spec for spec in specs if not unsupported_reason(kernel, spec, platform)]
    assert len(offered) == count
    for spec in offered:
        samples = ops.Samples(spec, platform)
        weight = samples.weight(spec.packing, spec.outputs, spec.inputs)
        out = scaled_linear(samples.input(3, spec.inputs, spec.packing), weight, None)
        assert out.shape == (3, spec.outputs)


def test_without_a_gpu_they_are_not_chosen():
    spec = ops.LinearSpec(BF16, 256, 512, fp8(FN), False)
    with pytest.raises(AssertionError, match="only a trial on the device"):
        check_kernel(ops.linear, spec, "scaled_mm", emulate="sm_90")
