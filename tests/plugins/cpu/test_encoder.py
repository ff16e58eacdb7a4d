"""The native kernels of pooling models, for each instruction set that this processor runs."""

from typing import get_args

import pytest
import torch

from core import ops
from core.settings.pooling import PoolingMode
from core.testing import check_kernel
from core_cpu import rowwise
from tests.plugins.cpu.specs import F32


@pytest.mark.parametrize("shape", [(3, 3, 32), (4, 2, 21), (1, 1, 3)])
def test_two_way_attention(isa, shape):
    check_kernel(ops.encoder_attention, ops.EncoderAttentionSpec(F32, *shape), "cpu")


@pytest.mark.parametrize("mode", get_args(PoolingMode))
def test_pooling(isa, mode):
    check_kernel(ops.pool_tokens, ops.PoolSpec(F32, 71, mode), "cpu")


def test_gelu_is_exact_to_rounding(isa):
    x = torch.linspace(-12, 12, 4001)[None]
    error = rowwise.activation(x, "gelu", False) - torch.nn.functional.gelu(x.double())
    assert (error.abs() <= 4e-7 * x.abs()).all()
