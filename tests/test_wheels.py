import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.full
def test_make_wheels_builds_each_with_only_its_own_packages():
    subprocess.run(["make", "wheels"], cwd=ROOT, check=True)
    packages = {}
    for wheel in (ROOT / "dist").glob("*.whl"):
        tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
        packages[wheel.name.partition("-")[0]] = {top for top in tops if "." not in top}
    assert packages == {
        "core_llm": {"core", "core_api", "core_models_common"},
        "core_llm_cpu": {"core_cpu"},
        "core_llm_cuda": {"core_cuda"},
        "core_llm_rocm": {"core_rocm"},
        "core_llm_triton": {"core_triton"},
        "core_llm_deepseek": {"core_models_deepseek"},
        "core_llm_quant_fp": {"core_quant_fp"},
    }


@pytest.mark.full
def test_a_system_environment_keeps_its_own_torch_and_triton(tmp_path):
    flags = ["PLATFORM=rocm", "VENV=system", f"OVERLAY={tmp_path}", f"PYTHON={sys.executable}"]
    done = subprocess.run(["make", "serve", *flags], cwd=ROOT, capture_output=True, text=True)
    assert "core serve: The platform rocm" in done.stderr
    (packages,) = tmp_path.glob("lib/*/site-packages")
    assert not [*packages.glob("torch*"), *packages.glob("triton*")]
    assert list(packages.glob("core_llm_rocm-*"))
    where = [tmp_path / "bin/python", "-c", "import torch; print(torch.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(sys.prefix)
