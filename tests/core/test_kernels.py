"""Kernel choice, with kernels that really crash, hang and miscompute."""

import re
import sys

import msgspec
import pytest

from core import ops
from core.cli import main
from core.errors import StartupError
from core.kernels.messages import TrialRequest
from core.kernels.trial_process import run_trial
from core.platforms.reference import ReferencePlatform
from core.settings import EngineSettings
from tests.support.checkpoints import random_tokens
from tests.support.oracle import errors, reference_model, tiny

KERNELS = """
import ctypes, pathlib, time
from core import attention, ops

def segfault(*args): ctypes.string_at(0)
def hang(*args): time.sleep(600)
def wrong(*args): return ops.activation(*args) * 1.001
def nan(*args): return ops.activation(*args) * float("nan")
def slow(*args): time.sleep(0.3); return ops.activation(*args)
def raises(*args): raise RuntimeError("no such tile")
def good(*args):
    import guest_library
    with pathlib.Path(__file__).with_name("calls").open("a") as calls: calls.write(".")
    return ops.activation(*args)

class forgetful(attention.attention.reference):
    def __call__(self, batch, *rest):
        out = super().__call__(batch, *rest)
        return out * (batch.positions < 1000)[:, None, None]
"""
ENTRY = """
from core.plugins import Kernel, hookimpl
@hookimpl
def core_kernels():
    for rank, name in enumerate({names}):
        op = "attention" if name == "forgetful" else "activation"
        yield Kernel(op, name, "guest_kernels:" + name, platforms=("reference",), priority=-rank)
    check = lambda spec, platform: "too wide"
    yield Kernel("activation", "picky", "a:b", platforms=("reference",), check=check)
    yield Kernel("uninstalled_op", "dormant", "a:b", platforms=("reference",))
"""


@pytest.fixture
def guest(install_plugin, monkeypatch, tmp_path):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    modules = {"guest_kernels": KERNELS, "guest_library": ""}
    yield lambda *names: install_plugin("guest", ENTRY.format(names=names), **modules)
    for module in ("guest", *modules):
        sys.modules.pop(module, None)


def report(capsys, folder, *flags):
    assert main(["kernels", str(folder), "--platform", "reference", *flags]) == 0
    return re.sub(" +", " ", capsys.readouterr().out)


def test_bad_kernels_are_set_aside_and_the_next_serves(guest, tiny_llama, capsys, caplog):
    guest("segfault", "good", "hang", "forgetful")
    listing = report(capsys, tiny_llama, "--dtype", "float32")
    for line in (
        "activation good",
        "not segfault: failed its trial: its process was killed by SIGSEGV",
        "not picky: does not fit: too wide",
        "not hang: lower priority than good",
        "not cpu: does not fit: it is for the cpu platform",
        "attention reference",
        "not forgetful: failed its trial: differs from the reference",
    ):
        assert line in listing
    assert "guest_kernels" not in sys.modules  # only the child imported them
    assert "runs on the slow reference" in caplog.text

    llm = tiny(tiny_llama, platform="reference", dtype="float32")
    assert errors(llm, reference_model(tiny_llama), random_tokens(20), decode=3).max() < 2e-5
    with pytest.raises(StartupError, match="activation=segfault failed its trial"):
        tiny(tiny_llama, platform="reference", dtype="float32", kernel="activation=segfault")


@pytest.mark.parametrize(
    ("name", "fault", "cacheable"),
    [
        ("wrong", "differs from the reference", True),
        ("nan", "differs from the reference by nan", True),
        ("absent", "cannot be imported", False),
        ("raises", "raised RuntimeError: no such tile", False),
    ],
)
def test_a_verdict_says_how_the_kernel_failed(guest, name, fault, cacheable):
    guest()
    spec = msgspec.json.encode(ops.ActivationSpec("float32", "silu", 8, True))
    load = f"guest_kernels:{name}"
    trial = TrialRequest(ops.activation.path, "core.ops:ActivationSpec", spec, load, None)
    verdict = run_trial(trial, ReferencePlatform(EngineSettings(model="m")))
    assert verdict.fault.startswith(fault)
    assert verdict.cacheable == cacheable


@pytest.mark.parametrize(
    "module", ["guest_library", pytest.param("guest_kernels", marks=pytest.mark.full)]
)
def test_verdicts_are_cached_until_code_that_they_ran_changes(guest, tiny_llama, capsys, module):
    site = guest("good")
    source, calls = (site / f"{module}.py").read_text(), []
    for change in ("", "", "# edited"):
        (site / f"{module}.py").write_text(source + change)
        report(capsys, tiny_llama)
        calls.append(len((site / "calls").read_text()))
    assert calls == [2, 2, 4]


def test_an_api_1_kernel_is_not_offered_a_newer_activation(guest, tiny_llama, capsys):
    site = guest("good")
    listing = report(capsys, tiny_llama, "--hf-overrides", '{"hidden_act": "relu2"}')
    assert "not good: does not fit: its `supports` does not list kind=relu2" in listing
    assert not (site / "calls").exists()


def test_a_hang_is_cut_short_and_not_remembered(guest, tiny_llama, capsys, monkeypatch, tmp_path):
    guest("hang")
    monkeypatch.setattr("core.platforms.Platform.trial_deadline", 0.5)
    assert "did not finish" in report(capsys, tiny_llama)
    assert not list((tmp_path / "cache").rglob("*.json"))


@pytest.mark.full
def test_where_rivals_are_timed_the_faster_wins(guest, tiny_llama, capsys, monkeypatch):
    guest("slow", "good", "wrong")
    monkeypatch.setattr("core.platforms.Platform.times_rivals", True)
    listing = report(capsys, tiny_llama)
    assert "activation good" in listing
    assert "not slow: slower than good" in listing
    assert "not wrong: failed its trial" in listing


def test_an_override_wins(guest, tiny_llama, capsys):
    guest("good")
    listing = report(capsys, tiny_llama, "--kernel", "activation=reference")
    assert "activation reference" in listing
    assert "not good: --kernel chose reference" in listing


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("activation=picky", "too wide"),
        ("activation=nobody", "providers of activation are"),
        ("activaton=reference", "Did you mean activation"),
    ],
)
def test_an_override_that_cannot_hold_is_an_error(guest, tiny_llama, override, message):
    guest()
    with pytest.raises(StartupError, match=message):
        tiny(tiny_llama, platform="reference", kernel=override)
