"""The oldest software that Core supports, installed from a bundle and run with no network.

The environment takes 5 GB. It is built on first use, with micromamba or a python3.12, and is kept
in the user's cache folder.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.configs import model_argument
from tests.support.checkpoints import SMOL

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[1]
PACKAGES = ROOT / "requirements/reference-host.txt"
HOST = Path(
    os.environ.get("XDG_CACHE_HOME") or "~/.cache", "core-tests/reference-host"
).expanduser()
LACKS = ["msgspec", "pydantic", "llguidance", "fastapi", "uvicorn", "hatchling", "pytest-asyncio"]
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
OFFLINE = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

# It runs beside the server, since nothing outside a network namespace can reach into it.
ASK = """
import json, subprocess, sys, time, urllib.request

server = subprocess.Popen([*sys.argv[1:], "--port", "8000"])
question = [{"role": "user", "content": "What is the capital of France?"}]
body = json.dumps({"messages": question, "temperature": 0, "max_tokens": 12}).encode()
url, headers = "http://127.0.0.1:8000/v1/chat/completions", {"Content-Type": "application/json"}
try:
    while server.poll() is None:
        try:
            reply = json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))
            break
        except urllib.error.HTTPError:
            raise
        except OSError:
            time.sleep(0.5)
finally:
    server.terminate()
    server.wait()
print(reply["choices"][0]["message"]["content"])
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


@pytest.fixture(scope="module")
def python():
    if not shutil.which("ip") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("needs `unshare --net` and `ip`")
    HOST.parent.mkdir(parents=True, exist_ok=True)
    python, stamp = HOST / "bin/python", HOST / ".built"
    with HOST.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == PACKAGES.read_text():
            return python
        shutil.rmtree(HOST, ignore_errors=True)
        if shutil.which("micromamba"):
            channel = ["--override-channels", "-c", "conda-forge"]
            run("micromamba", "create", "-y", "-p", HOST, *channel, "python=3.12", "pip")
        elif shutil.which("python3.12"):
            run("python3.12", "-m", "venv", HOST)
        else:
            pytest.skip("needs micromamba or python3.12")
        run(python, "-m", "pip", "install", "--no-deps", "-r", PACKAGES)
        shutil.copy(PACKAGES, stamp)
    return python


class Host:
    """A user on the reference host, with bundles that were made elsewhere."""

    def __init__(self, python, folder):
        self.python, self.folder = python, folder
        self.variables = {
            "PATH": f"{os.defpath}:/usr/sbin:/sbin",
            "HOME": str(folder),
            "PYTHON": str(python),
            "OMP_NUM_THREADS": "1",
            "TMPDIR": tempfile.gettempdir(),
        }
        self.freeze = folder / "freeze.txt"
        self.freeze.write_text(self.packages())

    def packages(self):
        return self.offline(self.python, "-m", "pip", "list", "--format=freeze")

    def offline(self, *command, cwd=None):
        return run(*OFFLINE, *command, cwd=cwd or self.folder, env=self.variables)

    def install(self, platform):
        """Returns the `core` command of a new environment."""
        bundle, environment = self.folder / f"bundle-{platform}", self.folder / platform
        if not environment.exists():
            options = [f"PLATFORM={platform}", "PYTHON_VERSION=3.12", f"HAVE={self.freeze}"]
            options += [f"BUNDLE={bundle}", f"BUNDLER={self.folder}/bundler"]
            variables = dict(os.environ)
            if platform == "cpu":  # ahead of any shim of that name
                (self.folder / "path").mkdir()
                (self.folder / "path/python3.12").symlink_to(self.python)
                variables["PATH"] = f"{self.folder}/path:{os.environ['PATH']}"
            run("make", "bundle", f"PYTHON={sys.executable}", *options, cwd=ROOT, env=variables)
            self.offline("sh", bundle / "install.sh", environment)
        return environment / "bin/core"


@pytest.fixture(scope="module")
def host(python, tmp_path_factory):
    return Host(python, tmp_path_factory.mktemp("host"))


def test_the_bundle_is_small_and_leaves_the_hosts_packages_alone(host):
    before = host.packages()
    assert not {line.partition("==")[0] for line in before.split()} & {*LACKS}
    core = host.install("cuda")
    assert host.packages() == before
    files = [path for path in (host.folder / "bundle-cuda").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 30 << 20
    assert not [path for path in files if path.name.startswith(("torch", "triton", "numpy"))]
    assert "torch: 2.11.0" in host.offline(core, "doctor")


def test_the_install_script_says_why_it_stops(host, tmp_path):
    host.install("cuda")
    bundle = shutil.copytree(host.folder / "bundle-cuda", tmp_path / "bundle")

    def failure(python):
        command = [*OFFLINE, "sh", bundle / "install.sh", tmp_path / "environment"]
        variables = host.variables | {"PYTHON": str(python)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode
        return done.stderr

    run(host.python, "-m", "venv", tmp_path / "bare")
    assert "has no torch" in failure(tmp_path / "bare/bin/python")
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    for info in HOST.glob("lib/python3.12/site-packages/torch-*.dist-info"):
        (site / info.name).symlink_to(info)
    assert "lacks a package that the bundle left out" in failure(tmp_path / "bare/bin/python")
    if sys.version_info[:2] != (3, 12):
        assert "This bundle is for Python 3.12" in failure(sys.executable)
    next(bundle.glob("wheels/fastapi*")).write_bytes(b"cut short")
    assert "damaged" in failure(host.python)


@pytest.mark.parametrize("platform", ["cuda", "cpu"])
def test_the_quick_selftest_passes(host, platform):
    """Without a GPU, the cuda bundle runs it on the reference platform."""
    path = host.folder / f"selftest-{platform}.json"
    print(host.offline(host.install(platform), "selftest", "--quick", "--json", path))
    report = json.loads(path.read_text())
    passed = {result["name"] for result in report["results"] if result["status"] == "pass"}
    assert report["ok"]
    assert {"serve/deepseek-v3/block-fp8", "serve/llama/mxfp4", "http/llama/default"} < passed


def test_it_serves_a_model_from_disk(host):
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    command = [host.install("cuda"), "serve", model, "--max-model-len", 256]
    assert "Paris" in host.offline(host.python, "-c", ASK, *command)


def test_the_gpu_tests_need_only_what_the_host_has(host):
    python = host.install("cuda").with_name("python")
    options = ["--collect-only", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    tests = "tests/plugins/triton_kernels/test_on_gpu.py"
    assert "::test_" in host.offline(python, "-m", "pytest", *options, tests, cwd=ROOT)


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx950"])
@pytest.mark.parametrize(("model", "ranks"), [("llama-3.1-8b", 1), ("deepseek-r1", 8)])
def test_real_models_compile(host, model, ranks, target):
    core = host.install("cuda" if target.startswith("sm_") else "rocm")
    options = ["--target", target, "-tp", ranks, "--strict-kernels", "--compile"]
    assert f"variants fit {target}" in host.offline(
        core, "kernels", model_argument(model), *options
    )
