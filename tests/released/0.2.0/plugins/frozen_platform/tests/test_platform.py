import pytest
from core import ops
from core.attention import AttentionSpec, CacheSpec, attention
from core.testing import check_kernel, check_platform
from core.weights import Packing

from frozen_platform.plugin import NAME


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_linear_matches_its_op(stored):
    spec = ops.LinearSpec("float32", outputs=77, inputs=141, packing=Packing(stored), bias=True)
    check_kernel(ops.linear, spec, NAME)


@pytest.mark.parametrize(("dtype", "window"), [("float16", None), ("float8_e4m3fn", 50)])
def test_attention_matches_its_op(dtype, window):
    cache = CacheSpec((("k", 2, 24), ("v", 2, 24)), dtype, page_size=16, window=window)
    spec = AttentionSpec("float32", heads=6, kv_heads=2, head_dim=24, scale=0.2, cache=cache)
    check_kernel(attention, spec, NAME)


def test_it_serves_a_model_on_its_own_kernels():
    check_platform(NAME, strict_kernels=True)
