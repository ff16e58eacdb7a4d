import subprocess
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
        "core_llm_deepseek": {"core_models_deepseek"},
        "core_llm_quant_fp": {"core_quant_fp"},
    }
