"""The kernel for bf16 units: on an emulation of each, and on any that this processor has."""

import pytest
import torch

from core import SamplingParams, ops
from core.kernels.compare import mismatch
from core.platforms import HostPlatform
from core.settings import EngineSettings
from core.weights import Packing
from core.weights.noise import random_weight
from core_cpu import bf16_linear, library, platform
from tests.plugins.cpu import emulation
from tests.support.oracle import tiny

BF16 = Packing("bfloat16")


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    with emulation.build_bf16(tmp_path_factory.mktemp("units")) as process:
        yield emulation.Remote(process)


@pytest.fixture(params=["avx512-bf16", "amx", *(["real"] if library.bfloat16_units() else [])])
def units(request, monkeypatch):
    if request.param != "real":
        monkeypatch.setattr(bf16_linear, "launch", request.getfixturevalue("emulated").launch)
        monkeypatch.setattr(bf16_linear, "bfloat16_units", lambda: request.param)


@pytest.mark.parametrize("shape", [(141, 201), (1, 5), (64, 64)])
def test_it_matches_its_op(units, shape):
    spec = ops.LinearSpec("float32", *shape, BF16, bias=shape[0] > 1, rounded=True)
    host = HostPlatform(EngineSettings.create())
    paths = ("core_cpu.bf16_linear:linear", "core_cpu.bf16_linear:repack")
    assert mismatch(ops.linear, spec, *paths, host) is None


def test_a_row_is_rounded_to_nearest_and_does_not_depend_on_its_batch(units):
    weight = bf16_linear.repack(random_weight(BF16, 40, 70, 1, torch.manual_seed(0)))
    x = torch.randn(150, 80)[:, :70]
    x[0] = torch.nan  # it stays in the scratch buffer's unused rows during later calls
    whole = bf16_linear.linear(x.bfloat16().float(), weight, None)
    for rows in [*range(1, 35), 149]:
        assert torch.equal(bf16_linear.linear(x[-rows:], weight, None), whole[-rows:])


@pytest.mark.parametrize("dtype", ["bfloat16", "auto"])
def test_only_dtype_bfloat16_lets_inputs_be_rounded(monkeypatch, dtype):
    monkeypatch.setattr(platform, "bfloat16_units", lambda: "amx")
    precision = platform.CpuPlatform(EngineSettings.create(dtype=dtype)).precision("bfloat16")
    assert precision.operands == {"bfloat16": "bfloat16", "auto": None}[dtype]


@pytest.mark.full
@pytest.mark.trials
def test_a_model_is_served_whether_or_not_the_units_pass_their_trial(
    tiny_llama, monkeypatch, caplog
):
    def scores(**settings):
        with tiny(tiny_llama, **settings) as llm:
            (output,) = llm.generate([*range(3, 40)], SamplingParams(prompt_logprobs=0))
        scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        return torch.tensor([position[token].logprob for token, position in scored])

    exact, present = scores(), library.bfloat16_units()
    monkeypatch.setattr(platform, "bfloat16_units", lambda: present or "amx")
    assert (scores(dtype="bfloat16") - exact).abs().mean() < 0.1
    assert ("linear=cpu-bf16 is set aside" in caplog.text) == (not present)
