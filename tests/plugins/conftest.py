import json

import pytest

from core.cli import main


@pytest.fixture
def torch_build(tmp_path, monkeypatch):
    """Puts another build's `torch/version.py` first on the path, as its wheel would lay it out."""

    def pretend(version, hip=None, cuda=None):
        (package := tmp_path / "builds/torch").mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").touch()
        (package / "version.py").write_text(f"__version__ = {version!r}\n{hip = }\n{cuda = }\n")
        monkeypatch.syspath_prepend(package.parent)

    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    return pretend


@pytest.fixture
def doctor(capsys):
    """Runs `core doctor --json`, and returns the findings about one platform, as lines."""

    def run(platform):
        status = main(["doctor", "--json"])
        report = json.loads(capsys.readouterr().out)
        assert (
            status == (not report["ok"]) == any(f["level"] == "fault" for f in report["findings"])
        )
        own = (each for each in report["findings"] if each["topic"].startswith(platform))
        return "\n".join(f"{each['level']}: {each['detail']} | {each['fix']}" for each in own)

    return run
