"""`make bundle`, and the Makefile's other installs, against a folder of made-up wheels."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from requirements import bundle

ROOT = Path(__file__).parents[1]


def write_wheel(folder, name, version, *requires, tag="py3-none-any", module=None):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{module or name.replace('-', '_')}/__init__.py", "")
        info = f"{stem}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "\n".join([*metadata, *(f"Requires-Dist: {r}" for r in requires)])
        )
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only place where pip finds anything."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "MAKE", "MFLAGS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    return tmp_path / "index"


def test_a_freeze_file_as_pip_and_people_write_it(tmp_path):
    (path := tmp_path / "freeze.txt").write_bytes(
        b"\xef\xbb\xbftorch==2.11.0+cu130\r\n\r\n# Editable install\n-e /app/aiter\n"
        b"  Prometheus_Client == 0.27.0  # metrics\npackaging @ file:///build/work\n"
        b"numpy==2.5.5 \\\n    --hash=sha256:00\ndistro-info===1.1build1\nnumpy==2.5.5"
    )
    assert bundle.read_freeze(path) == {
        "torch": Version("2.11.0+cu130"),
        "prometheus-client": Version("0.27.0"),
        "packaging": None,
        "numpy": Version("2.5.5"),
        "distro-info": None,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Package Version\n------- -------\nnumpy   2.5.5", "Line 1 .* not 'Package Version'"),
        (b"rich==15\nnumpy>=2", "Line 2 .* should be NAME==VERSION"),
        (b"numpy", "should be NAME==VERSION"),
        (b"numpy==2.*", "should be NAME==VERSION"),
        (b"numpy==2.5\nNumPy==1.26", "Line 2 .* gives numpy a second version"),
        (b"# nothing", "lists no package"),
        ("numpy==2.5".encode("utf-16"), "as UTF-8"),
        (b"#" * (1 << 21), "over 1 MiB"),
    ],
    ids=range(8),
)
def test_a_freeze_file_that_cannot_be_trusted(tmp_path, content, message):
    (path := tmp_path / "freeze.txt").write_bytes(content)
    with pytest.raises(bundle.BundleError, match=f"{message}.*pip list --format=freeze"):
        bundle.read_freeze(path)


def test_a_bundle_holds_what_the_target_lacks_for_the_targets_python(tmp_path, index):
    needs = ["torch>=2.11", "present>=1", "stale>=2", "pinned", "native[extra]"]
    needs += ["newer; python_version >= '3.14'", "older; python_version < '3.14'"]
    ours = write_wheel(tmp_path / "built", "core-llm", "0.1", *needs)
    for name in ("torch", "triton", "present", "stale", "pinned", "newer", "older", "optional"):
        for version in ("2", "3"):
            write_wheel(index, name, version)
    for python in ("cp311", "cp314"):
        tag = f"{python}-{python}-manylinux_2_17_x86_64"
        write_wheel(index, "native", "1", "optional<3; extra == 'extra'", "triton", tag=tag)
    installed = {"present": Version("1"), "stale": Version("1"), "torch": Version("2.11.0+cu130")}
    target = bundle.Target("3.14", "x86_64", installed)
    tested = {"pinned": Version("2"), "optional": Version("3")}
    wheels = bundle.Resolver(target, tested, tmp_path / "pip").resolve([ours])
    assert sorted(wheel.name.removesuffix("-py3-none-any.whl") for wheel in wheels) == [
        *("core_llm-0.1", "native-1-cp314-cp314-manylinux_2_17_x86_64.whl"),
        *("newer-3", "optional-2", "pinned-2", "stale-3"),
    ]

    installed["torch"] = Version("2.10")
    with pytest.raises(bundle.BundleError, match=r"has torch 2.10, and Core needs torch>=2.11"):
        bundle.Resolver(target, tested, tmp_path / "pip").resolve([ours])


def test_a_bundle_replaces_no_other_folder(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(bundle.BundleError, match="is no bundle"):
        bundle.write_bundle("cuda", bundle.Target("3.12", "x86_64", {}), tmp_path)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_bundle_has_the_plugins_that_r1_needs_and_none_to_compile(platform):
    plugins = {project.name for project in bundle.projects(platform)[1:]}
    assert plugins == {platform, "triton_kernels", "quant_fp", "quant_int", "models_deepseek"}


@pytest.fixture
def make(tmp_path, index):
    """Runs the Makefile in a folder that has only it and the requirements."""
    shutil.copytree(ROOT / "requirements", tmp_path / "requirements")
    shutil.copy(ROOT / "Makefile", tmp_path)

    def make(*arguments):
        command = ["make", f"PYTHON={sys.executable}", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return make


def test_the_torch_that_was_asked_for_stays_and_aiter_comes_with_it(tmp_path, index, make):
    (tmp_path / "requirements/run.txt").write_text("torch==2.13.0\nlibrary==1\n")
    write_wheel(index, "torch", "2.13.0")
    write_wheel(index, "torch", "2.11.0+rocm7.2")
    write_wheel(index, "library", "1", "torch")
    aiter = write_wheel(index, "amd-aiter", "1", "torch", module="aiter")
    # Without a pip of its own, which would take seconds to install.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)

    make("env/.run", "VENV=env", "PLATFORM=rocm", "TORCH=torch==2.11.0+rocm7.2", f"AITER={aiter}")
    installed = {path.stem for path in site.glob("*.dist-info")}
    assert installed == {"torch-2.11.0+rocm7.2", "library-1", "amd_aiter-1"}

    shutil.rmtree(site / "aiter")
    command = ["sh", ROOT / "requirements/aiter.sh", tmp_path / "env"]
    done = subprocess.run(
        command, env={"AITER": "none"}, capture_output=True, text=True, check=True
    )
    assert "Without it, MLA, experts and fp8 run slower" in done.stderr


def test_make_test_gpu_needs_no_index_beside_a_bundle_and_uses_several_workers(tmp_path, make):
    (tmp_path / "dist/bundle").mkdir(parents=True)
    for name in ("install.sh", "SHA256SUMS"):
        (tmp_path / "dist/bundle" / name).touch()
    commands = make("--dry-run", "test-gpu")
    assert "pip" not in commands
    assert commands.index("dist/bundle/install.sh") < commands.index("core selftest")
    assert "-n 8 --dist load " in commands
