import json
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

from core import LLM
from core.cli import main
from core.errors import StartupError
from core.weights import Weight
from tests.configs import model_argument
from tests.support.checkpoints import SMOL


@pytest.fixture
def plan(capsys):
    def run(model, flags=""):
        platform = ["--platform=auto"] * ("--gpu " in flags)
        status = main(["plan", model_argument(model), "--json", *platform, *flags.split()])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["fits"])
        return report

    return run


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("deepseek-v2-lite", 15_706_484_224),
        ("llama-3.1-8b", 8_030_261_248),
        ("c4ai-command-r-v01", 34_980_831_232),
    ],
)
def test_parameter_counts(plan, model, parameters):
    report = plan(model, "--gpu b200")
    assert report["parameters"] == parameters
    assert report["weight_bytes_per_device"] == pytest.approx(2 * parameters, rel=0.01)


def test_r1_fits_eight_mi300x(plan):
    report = plan("deepseek-r1", "--gpu MI300X -tp 8 --kv-cache-dtype fp8 --port 8001")
    assert (report["fits"], report["parameters"]) == (True, 671_026_419_200)
    assert report["kv_bytes_per_token_per_device"] == 61 * 576
    assert report["kv_tokens"] > 2_000_000


@pytest.mark.full
def test_r1_does_not_fit_eight_h100_and_the_advice_holds(plan):
    report = plan("deepseek-r1", "--gpu h100 -tp 8")
    assert "It fits with -tp 8 -pp 2; or -q mxfp4." in report["problem"]
    assert plan("deepseek-r1", "--gpu h100 -tp 8 -pp 2")["fits"]
    assert plan("deepseek-r1", "--gpu mi300x -tp 8 --enable-dp-attention")["kv_tokens"] > 5_000_000


def test_405b_needs_eight_mi300x(plan, capsys):
    report = plan("llama-3.1-405b", "--gpu mi300x -tp 8")
    assert (report["fits"], report["parameters"]) == (True, 405_853_388_800)
    assert report["kv_bytes_per_token_per_device"] == 126 * 2 * 128 * 2
    assert report["decode_tokens_per_second_ceiling"] == pytest.approx(5.3e12 / (405.8e9 / 4), 0.01)
    assert main(["plan", model_argument("llama-3.1-405b"), "--platform=rocm", "--gpu=mi300x"]) == 1
    assert re.search(r"short by .*It fits with -tp 8\.", capsys.readouterr().out, re.DOTALL)


def test_what_cannot_fit_is_refused_before_it_is_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr("core.engine.start.download_weights", lambda *_: pytest.fail("downloaded"))
    with pytest.raises(StartupError, match="for weights"):
        LLM(SMOL, download_dir=tmp_path, hf_overrides={"intermediate_size": 1 << 28})


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (SMOL, {}),
        pytest.param(
            "deepseek-v2-lite",
            {"load_format": "dummy", "quantization": "mxfp4"},
            marks=pytest.mark.full,
        ),
    ],
    ids=["smollm2", "v2-lite"],
)
def test_the_plan_is_what_a_real_run_allocates(plan, model, settings):
    settings |= {"max_num_seqs": 2, "max_model_len": 2048}
    report = plan(model, " ".join(f"--{name}={value}" for name, value in settings.items()))
    with LLM(model_argument(model), skip_tokenizer_init=True, **settings) as llm:
        layers = list(llm._engine.model_runner.graph_runner.model.modules())
        cache = sum(
            t.nbytes for m in layers if hasattr(m, "cache") for t in m.cache.tensors.values()
        )
        held = tree_leaves([[v for k, v in vars(m).items() if k[0] != "_"] for m in layers])
        held += [
            part for each in held if isinstance(each, Weight) for part in (each.data, each.scales)
        ]
        weights = sum(
            {t.data_ptr(): t.nbytes for t in held if isinstance(t, torch.Tensor)}.values()
        )
    planned = report["kv_tokens"] * report["kv_bytes_per_token_per_device"]
    print(f"weights {report['weight_bytes_per_device'] / weights:.4f}, cache {planned / cache:.4f}")
    assert report["weight_bytes_per_device"] == pytest.approx(weights, rel=0.03)
    assert planned == pytest.approx(cache, rel=0.03)
