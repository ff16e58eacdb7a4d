import gc
import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.packages import write_plugin
from tests.support.scheduling import SLOWEST, Scheduling
from tests.support.startup import skip_trials

# Before anything imports Triton. Tests that compile start processes of their own.
ON_GPU = os.environ.setdefault("TRITON_INTERPRET", "1") == "0"

collect_ignore = ["released"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--trials", action="store_true", help="try kernels in every test")


def pytest_configure(config):
    config.addinivalue_line("markers", "trials: kernels face their trials, which others skip")
    skip_trials.install()
    gc.set_threshold(50_000)  # as in support/startup/sitecustomize.py
    # A shell starts a background job with SIGINT ignored, and our children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    config.option.loadscopereorder = False  # which would put the files with the most tests first
    return Scheduling(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports leaks of whatever is not collected at exit


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A folder that all the xdist workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def _private_environment(run_folder, pytestconfig):
    """No setting leaks in, and the whole run shares one cache of verdicts and compiled kernels."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CORE_")]:
            if name not in ("CORE_CPU_ISA", "CORE_PLATFORM"):
                patch.delenv(name)
        if not ON_GPU:
            patch.setenv("CORE_PLATFORM", "cpu")  # even where there is one
        cache = os.environ.get("TESTS_CACHE_DIR") or run_folder / "cache"
        patch.setenv("CORE_CACHE_DIR", str(Path(cache).resolve()))
        if not (ON_GPU or pytestconfig.option.trials):
            patch.setenv(skip_trials.VARIABLE, os.environ["CORE_CACHE_DIR"])
        patch.setenv("PYTHONPATH", str(Path(skip_trials.__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _trials(request, monkeypatch):
    """Turns trials on for one test. Fixtures of a wider scope start without them."""
    if request.node.get_closest_marker("trials"):
        monkeypatch.delenv(skip_trials.VARIABLE, raising=False)


@pytest.fixture(autouse=True)
def _warnings_are_logged():
    """An earlier test may have left Core logging only errors, as `core plan` does."""
    logger = logging.getLogger("core")
    logger.setLevel(min(logger.level, logging.WARNING))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support import checkpoints  # here, since xdist's controller needs no torch

    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs modules as a wheel would, for this process and its children."""

    def install(name, source, **modules):
        site = tmp_path / f"site-{name}"
        write_plugin(site, name, source, **modules)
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
