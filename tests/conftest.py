import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints

# Before anything imports Triton. Tests that compile start processes of their own.
ON_GPU = os.environ.setdefault("TRITON_INTERPRET", "1") == "0"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """No setting leaks in, and trials really run: their verdicts start empty."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CORE_")]:
            if name not in ("CORE_CPU_ISA", "CORE_PLATFORM"):
                patch.delenv(name)
        if not ON_GPU:
            patch.setenv("CORE_PLATFORM", "cpu")  # even where there is one
        patch.setenv("CORE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs modules as a wheel would, for this process and its children."""

    def install(name, source, **modules):
        site = tmp_path / f"site-{name}"
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[core.plugins]\n{name} = {name}\n")
        if "CORE_API" not in source:
            source += "\nCORE_API = 1\n"
        for module, text in {name: source, **modules}.items():
            (site / f"{module}.py").write_text(text)
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        return site

    return install


@pytest.fixture
def always_draft(monkeypatch):
    """Speculate as deeply as allowed, whether or not it pays."""
    monkeypatch.setattr("core.worker.speculation.policy._MARGIN", 0)
    monkeypatch.setattr(
        "core.worker.speculation.policy.DraftPolicy._estimate", lambda _, n, depth: 0.99**depth
    )
