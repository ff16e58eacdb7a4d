"""FlashInfer competes for prefills where it is installed, and only its trial admits it."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from core.attention import attention
from core.testing import check_kernel
from tests.plugins.triton_kernels.cases import BF16, F16, F32, FN, grouped
from tests.support.gpus import emulated

SOURCE = Path(__file__).with_name("flashinfer_double.py").read_text()
WINDOWED = grouped(BF16, 2, 1, 64, f"float8_{FN}", window=20, rotary_dim=16, soft_cap=5)


@pytest.fixture
def flashinfer(tmp_path, monkeypatch):
    def install(old="", new=""):
        assert old in SOURCE
        (package := tmp_path / "flashinfer").mkdir()
        (package / "__init__.py").write_text(SOURCE.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)

    steps = [{2: 16, 0: 45, 1: 1}, {1: 1, 2: 2, 0: 30}, {0: 1}]
    monkeypatch.setattr("core.attention.trial._schedule", lambda *_: ([0, 0, 0], steps))
    yield install
    for name in ("flashinfer", "core_cuda.flashinfer"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("spec", "change"),
    [
        (WINDOWED, ()),
        (grouped(F16, 4, 2, 64, F16, shared_kv=True), ()),
        (WINDOWED, ("age > self._window_left", "age >= self._window_left")),
        (WINDOWED, (" * (v_scale or 1)", "")),
    ],
    ids=["window", "shared", "off by one", "no scale"],
)
def test_its_trial_admits_it_only_if_it_is_right(flashinfer, spec, change):
    flashinfer(*change)
    with pytest.raises(AssertionError, match="differs from") if change else nullcontext():
        check_kernel(attention, spec, "flashinfer", emulate="sm_90")


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (grouped(BF16, 2, 1, 80, BF16), "64, 128 or 256"),
        (grouped(F32, 2, 1, 64, F32), "no kernel for float32"),
        (grouped(BF16, 2, 1, 64, F16), "over a float16 cache"),
        (grouped(BF16, 2, 1, 64, BF16, sinks=True), "sinks"),
    ],
)
def test_it_is_not_offered_what_it_lacks(flashinfer, spec, reason):
    flashinfer()
    with pytest.raises(AssertionError, match=reason):
        check_kernel(attention, spec, "flashinfer", emulate="sm_90")


def test_a_wrapper_does_not_plan_again_before_its_last_plan_is_uploaded(flashinfer):
    flashinfer()
    device = emulated("sm_90").device
    from core_cuda.flashinfer import PagedAttention

    backend = PagedAttention(WINDOWED)
    first = backend._idle_planner(device)
    first.uploaded = SimpleNamespace(query=lambda: False)
    assert backend._idle_planner(device) is not first
    first.uploaded = SimpleNamespace(query=lambda: True)
    assert backend._idle_planner(device) is first
