"""The suite's own shortcuts: they must save the work that they claim to, and no other."""

import os

import pytest

from tests.support.processes import run_core
from tests.support.startup import skip_trials


@pytest.mark.full
@pytest.mark.parametrize("skipping", [True, False])
def test_a_child_process_skips_trials_only_when_told_to(tiny_llama, tmp_path, skipping):
    variables = {"CORE_CACHE_DIR": str(tmp_path), skip_trials.VARIABLE: str(tmp_path) * skipping}
    done = run_core("kernels", tiny_llama, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    assert any(tmp_path.rglob("*.json")) != skipping
