"""What `make test-gpu` runs after `core selftest`: odd shapes, and every family's variants."""

import pytest
from msgspec import structs

from core.engine.meta_model import open_platform
from core.plugins import Registry
from core.settings import EngineSettings
from core.testing import check_kernel, check_model, check_platform
from core.weights.matrix import _for_device
from tests.plugins.triton_kernels.cases import CASES, name
from tests.support import checkpoints
from tests.support.families import FAMILIES
from tests.support.oracle import errors, reference_model, tiny

pytestmark = pytest.mark.gpu
SMALL = {"num_gpu_blocks_override": 256, "max_num_batched_tokens": 128, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def platform():
    return open_platform(EngineSettings(), Registry.discover())


def adapted(spec, capabilities):
    """With this GPU's fp8, and with quantised inputs only if it can multiply them."""

    def own(text):
        return text.replace("e4m3fnuz", "e4m3fn").replace("e4m3fn", capabilities.fp8)

    changes = {}
    for field in {"packing", "gate_up", "down"} & set(spec.__struct_fields__):
        packing = getattr(spec, field)
        scheme = packing.activations
        scheme = scheme and structs.replace(scheme, element=own(scheme.element))
        packing = structs.replace(packing, element=own(packing.element), activations=scheme)
        changes[field] = _for_device(packing, capabilities)
    if cache := getattr(spec, "cache", None):
        changes["cache"] = structs.replace(cache, dtype=own(cache.dtype))
    return structs.replace(spec, **changes)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_a_kernel_matches_its_op(platform, case):
    spec = adapted(case[2], platform.quantization)
    check_kernel(case[1], spec, "triton", platform=platform.name)


def test_the_platform_conforms(platform):
    check_platform(platform.name, strict_kernels=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(tmp_path, family):
    check_model(checkpoints.write_family(tmp_path, family), strict_kernels=True, **SMALL)


@pytest.mark.parametrize("weights", ["16-bit", "block-fp8", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", "deepseek-v3"])
def test_as_accurate_as_the_reference_ops(tmp_path, monkeypatch, family, weights):
    pytest.importorskip("ml_dtypes")  # which a host without an index may lack
    from tests.support.gpus import write_model

    folder, dequantized, settings = write_model(tmp_path, family, weights)
    model, prompt = reference_model(dequantized), checkpoints.random_tokens(400)
    ours = errors(tiny(folder, strict_kernels=True, **SMALL, **settings), model, prompt, 20).mean()
    monkeypatch.setattr(Registry, "kernels", ())
    assert ours <= 1.5 * errors(tiny(folder, **SMALL, **settings), model, prompt, 20).mean()
