"""`core selftest`, on plugins that are broken in one way each."""

import json
import sys
from contextlib import nullcontext

import pytest
import torch

from core.cli import main
from core.cli.selftest import accuracy, checkpoints, kernels, serving, table, timing
from core.cli.selftest.messages import Job
from core.cli.selftest.session import Session
from core.cli.selftest.settings import SelftestSettings
from core.plugins import Registry
from core.testing import ModelCase
from core.testing.oracle import expected_logprobs
from tests.support.processes import run_core

full = pytest.mark.full

ENTRY = """
from core.plugins import Kernel, ModelEntry, hookimpl
CORE_API = 2

@hookimpl
def core_models():
    yield ModelEntry("Acme", "acme_cases:Acme", selftest="acme_cases:CASES")
    yield ModelEntry("Gone", "acme_cases:Acme", selftest="acme_gone:CASES")

@hookimpl
def core_kernels():
    yield Kernel("rms_norm", "acme", "acme:norm", platforms=("cpu",), priority=-1)

def norm(*arguments):
    raise ArithmeticError("no")
"""
CASES = """
import os, time
from core.testing import FormatCase, ModelCase

Acme = None
CASES = (
    ModelCase("right", "llama", role="formats"),
    ModelCase("wrong", "llama", settings={"hf_overrides": {"rope_theta": 10.0}}),
    FormatCase("crash", tolerance=1, convert=lambda folder: os.abort()),
    FormatCase("hang", tolerance=1, convert=lambda folder: time.sleep(1e6)),
)
"""


@pytest.fixture
def selftest(install_plugin, tmp_path, capsys):
    install_plugin("acme", ENTRY, acme_cases=CASES, acme_gone="raise ImportError('gone')")

    def run(*options):
        status = main(["selftest", "--json", str(tmp_path / "report.json"), *options])
        report = json.loads((tmp_path / "report.json").read_text())
        results = {result["name"]: result for result in report["results"]}
        assert report["complete"]
        assert report["ok"] == (status == 0)
        return status, results, capsys.readouterr().out

    yield run
    sys.modules.pop("acme", None)


def test_one_failure_does_not_hide_the_rest(selftest, monkeypatch):
    monkeypatch.setenv("CORE_TENSOR_PARALLEL_SIZE", "64")  # meant for the user's own server
    names = ["plugin/acme_gone:CASES", "serve/right/fp32", "serve/right/crash"]
    status, results, text = selftest("--jobs", "1", "--only", *names)
    assert status == 1
    assert [results[name]["status"] for name in names] == ["fail", "pass", "fail"]
    differences = results["serve/right/fp32"]["figures"]["differences"]
    assert [*differences] == [
        f"{mode} at {n}" for mode in ("graphs", "eager") for n in (1, 64, 256)
    ]
    assert 0 < max(differences.values()) < 5e-5
    assert "killed by SIGABRT" in results["serve/right/crash"]["detail"]
    assert "acme_cases.py" in results["serve/right/crash"]["log"]
    assert f"torch: {torch.__version__}" in text
    assert "2 passed, 2 failed, 0 skipped" in text


@full
def test_a_hang_a_wrong_model_and_a_kernel_that_would_never_be_chosen(selftest):
    names = [
        "kernels/llama/default",
        "kernels/llama/hang",
        "http/llama/default",
        "serve/wrong/fp32",
    ]
    _, results, _ = selftest("--jobs", "1", "--case-timeout", "120", "--only", *names)
    assert [results[name]["status"] for name in names] == ["fail", "fail", "pass", "fail"]
    assert "graphs at 256: the mean difference in the prompts" in results[names[3]]["detail"]
    assert "rms_norm=acme [" in results[names[0]]["detail"]
    assert "did not end in 120 s" in results[names[1]]["detail"]


@full
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "serve/lama/fp32"], "Did you mean serve/llama/fp32?"),
        (["--platform", "cuda"], "FAIL  device"),
    ],
)
def test_what_stops_the_whole_run(options, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run_core("selftest", *options)
    assert done.returncode == 1
    assert message in done.stdout + done.stderr


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    assert main(["selftest", "--json", str(tmp_path / "absent/report.json")]) == 1
    assert "Give --json another file" in capsys.readouterr().err


@full
@pytest.mark.parametrize("options", [[], ["--quick", "--platform", "cuda", "--emulate", "sm_90"]])
def test_it_passes(options):
    done = run_core("selftest", *options, timeout=None)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def session(tmp_path):
    threads = torch.get_num_threads()
    (tmp_path / "log").touch()
    job = Job(None, "", str(tmp_path), str(tmp_path / "log"), 64, [])
    yield Session(job, SelftestSettings(), Registry.discover())
    torch.set_num_threads(threads)


def case_named(session, name):
    return next(case for case in table.cases(session) if case.name == name)


def test_the_quick_table_has_both_kinds_of_model_in_every_format(session):
    session.options = SelftestSettings(quick=True)
    names = {case.name for case in table.cases(session)}
    variants = ["default", "fp32", "fp8", "block-fp8", "mxfp4", "fp6", "two-ranks"]
    for model in ("llama", "deepseek-v3"):
        assert {f"serve/{model}/{variant}" for variant in variants} < names
        assert {f"http/{model}/default", f"ready/{model}/drafts"} < names
    assert "time-model/Llama-3.1-8B/default" in names


def test_the_lora_kernel_is_among_those_tried(session):
    _, trials = kernels._fitting(session, case_named(session, "kernels/llama/lora"))
    assert "lora=cpu" in {kernel.name for kernel, _ in trials}


@pytest.mark.parametrize(
    ("requests", "tokens", "error", "message"),
    [
        (slice(0), slice(None), 0, None),
        (slice(None), slice(None), 0.1, "in the prompts is 0.1"),
        (slice(None), slice(-7, None), 0.1, "in decoding is 0.1"),
        (slice(7, 8), slice(None), 0.8, "in request 7 is 0.8"),
        (slice(3, 4), slice(1), torch.nan, "not finite"),
    ],
)
def test_a_fault_in_one_request_of_many_fails(session, requests, tokens, error, message):
    session.models["small"] = ModelCase("small", "llama")
    oracle = accuracy.Oracle(session, case_named(session, "serve/small/default"))
    output = [5] * oracle.new_tokens
    answers = [
        accuracy.Answer(prompt, output, expected_logprobs(oracle._model, prompt + output))
        for prompt in oracle.prompts(12)
    ]
    for answer in answers[requests]:
        answer.logprobs[tokens] += error
    fault = oracle.compare(answers)[1]
    assert message in fault if message else fault is None


def test_a_stall_fails_the_readiness_check(session, monkeypatch):
    session.options = SelftestSettings(emulate="sm_90")  # only for its few requests
    monkeypatch.setattr(session.platform, "watch_stalls", lambda: nullcontext(["compiled it"] * 2))
    outcome = serving.check_readiness(session, case_named(session, "ready/llama/drafts"))
    assert (outcome.status, outcome.detail.splitlines()[1]) == ("fail", "compiled it (2 times)")


def test_the_roofline_of_llama_8b(session):
    """Against its published size: 8.03 billion parameters, of which 0.53 are the embedding."""
    roofline = timing.Roofline.of(session, case_named(session, "time-model/Llama-3.1-8B/default"))
    assert roofline.weight_bytes == pytest.approx(2 * 8.03e9, rel=0.005)  # and rope's table
    assert roofline.step_bytes == pytest.approx(2 * 7.505e9, rel=0.002)
    assert roofline.token_macs + roofline.head_macs == roofline.step_bytes / 2
    assert roofline.cache_bytes == 128 << 10


@full
def test_a_model_that_fits_is_timed(session):
    config = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 4096}
    session.models["small"] = ModelCase("small", "llama", config, role="timing")
    case = case_named(session, "time-model/small/default")
    assert (checkpoints.served(session, case) / "config.json").exists()
    steps = timing.time_model(session, case).figures["timings"]
    assert (steps[0]["phase"], steps[0]["tokens"]) == ("prefill", 2048)
    assert "decode" in {row["phase"] for row in steps}
    rows = timing.time_kernels(session, case).figures["timings"]
    assert {"linear", "attention"} < {row["op"] for row in rows}
