"""The watch that `core selftest` keeps on a ready engine notices each kind of stall."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from core.platforms import CaptureError
from core_triton.runtime import stalls
from tests.support.gpus import emulated

COMPILE = """
import torch, triton, triton.language as tl
from core.settings import EngineSettings
from core_cuda.platform import CudaPlatform
from core_triton.runtime import stalls

@triton.jit
def fill(pointer, VALUE: tl.constexpr):
    tl.store(pointer, VALUE)

with CudaPlatform.stand_in(EngineSettings(), "sm_90").launches():
    fill.warmup(torch.float32, VALUE=1, grid=(1,))
    with stalls.watch(emulated=True) as found:
        for value in (1, 2):
            fill.warmup(torch.float32, VALUE=value, grid=(1,))
print(*found, sep="\\n")
"""


def test_a_capture_and_a_read_of_a_result_are_noticed_under_emulation():
    platform, x = emulated("sm_90"), torch.ones(2)
    with platform.watch_stalls() as found:
        platform.stream().submit(lambda: {"x": x + 1}).result()
        assert not found
        platform.capturer().capture(lambda: x + 1)
        with pytest.raises(CaptureError):
            platform.stream().submit(lambda: {"x": x + x.sum().item()})
    assert [each.partition(":")[0] for each in found] == [
        "captured a graph",
        "would wait for the device",
    ]


def test_torchs_warning_of_a_wait_is_noticed_in_the_engines_thread(monkeypatch):
    """The messages are those of torch's c10_cuda library."""
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with stalls.watch(emulated=False) as found, ThreadPoolExecutor(1) as thread:
        for message in ("does not yet detect all", "called a", "called a"):
            thread.submit(warnings.warn, f"{message} synchronizing CUDA operation").result()
    assert (len(found), modes) == (2, ["warn", 0])


@pytest.mark.full
def test_a_new_variant_is_noticed(tmp_path):
    (script := tmp_path / "fill.py").write_text(COMPILE)
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    (line,) = subprocess.check_output([sys.executable, script], env=variables).splitlines()
    assert line.startswith(b"compiled fill")
