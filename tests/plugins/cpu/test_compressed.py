"""The native kernels of compressed attention and hyper-connections, on every instruction set."""

import pytest
import torch

from core import ops
from core.attention import CacheSpec, IndexSpec, compress, compressed_attention, indexer
from core.kernels import workloads
from core.platforms.reference import ReferencePlatform
from core.settings import EngineSettings
from core.testing import check_kernel
from tests.plugins.cpu.specs import F32
from tests.support.deepseek_v4 import ROTATED, compressed_spec, pooling_spec

CASES = [
    (ops.mix_streams, ops.StreamsSpec(F32, 4, 201, 20, 1e-6, 1e-6)),
    (ops.mix_streams, ops.StreamsSpec(F32, 3, 70, 2, 1e-3, 1e-6)),
    (ops.mix_streams, ops.StreamsSpec(F32, 4, 70, 0, 1e-6, 1e-6)),
    (ops.norm_rope, ops.NormRopeSpec(F32, ROTATED, 8, 1e-4)),
    (compress, pooling_spec(71, 4, overlap=True)),
    (compress, pooling_spec(23, 128)),
    (compressed_attention, compressed_spec(18, 144, cache="float16", ratio=4, top_k=512)),
    (compressed_attention, compressed_spec(3, 32, cache="float8_e4m3fn", ratio=128)),
    (compressed_attention, compressed_spec(window=300)),
    (indexer, IndexSpec(F32, 18, 24, 512, CacheSpec((("key", 1, 24),), "float16", 4, ratio=4))),
    (ops.route, ops.RouteSpec(F32, 384, 6, "sqrtsoftplus", True, norm=1, scale=2.5)),
    (ops.route, ops.RouteSpec(F32, 20, 6, "sqrtsoftplus", norm=1, hashed=True)),
]


@pytest.mark.parametrize(("op", "spec"), CASES, ids=str)
def test_a_kernel_matches_its_op(isa, op, spec):
    check_kernel(op, spec, "cpu", platform="reference")


@pytest.mark.parametrize(("op", "spec"), [CASES[index] for index in (0, 4, 6, 8)], ids=str)
def test_a_workload_gives_the_same_result_each_time_it_is_timed(op, spec):
    samples = ops.Samples(spec, ReferencePlatform(EngineSettings()))
    for size in (workloads.Size(3, context=20), workloads.Size(20, decoding=False)):
        workload = workloads.build(op, spec, op.reference, samples, size)
        first, second = (workload.call()[0] for _ in range(2))
        assert first.isfinite().all()
        assert torch.equal(first, second)
