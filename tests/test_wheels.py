"""The wheels, as a user installs them. The slow tests build the last commit, not the tree."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.checkpoints import SMOL
from tests.support.processes import serve

ROOT = Path(__file__).parents[1]
PROJECTS = {
    "core-llm": (".", ["core", "api/core_api", "plugins/models_common/core_models_common"]),
    "core-llm-cpu": ("plugins/cpu", ["core_cpu"]),
    "core-llm-deepseek": ("plugins/models_deepseek", ["core_models_deepseek"]),
    "core-llm-quant-fp": ("plugins/quant_fp", ["core_quant_fp"]),
    "core-llm-quant-int": ("plugins/quant_int", ["core_quant_int"]),
    "core-llm-triton": ("plugins/triton_kernels", ["core_triton"]),
    "core-llm-rocm": ("plugins/rocm", ["core_rocm"]),
    "core-llm-cuda": ("plugins/cuda", ["core_cuda"]),
}
"""Each wheel's folder and packages, after the wheels that it needs."""
FROM_THE_VENDOR = {"aiter", "triton"}
"""They come with a GPU's torch, under names that vary, so no wheel may ask for them."""
NEVER_INSTALLED = {"flashinfer": "flashinfer-python"}
"""The module and distribution of each extra that needs a GPU, so that no version is tested."""


def imported_by(package):
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_each_wheel_declares_what_it_imports_in_a_range_that_is_tested():
    assert {ROOT, *(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))} == {
        ROOT / folder for folder, _ in PROJECTS.values()
    }
    providers = packages_distributions()
    providers |= {Path(p).name: [name] for name, (_, each) in PROJECTS.items() for p in each}
    providers |= {module: [name] for module, name in NEVER_INSTALLED.items()}
    pinned = "".join(path.read_text() for path in ROOT.glob("requirements/[ret]*.txt"))
    pins = dict(re.findall(r"^([\w-]+)==([\w.]+)(?: ;.*)?$", pinned, re.M))
    for name, (folder, packages) in PROJECTS.items():
        project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        needed = [*map(Requirement, project["dependencies"])]
        extras = project.get("optional-dependencies", {}).values()
        declared = [*needed, *(Requirement(each) for extra in extras for each in extra)]
        assert not FROM_THE_VENDOR & {each.name for each in needed}
        for each in declared:
            assert each.specifier, f"{name} takes any {each.name}"
            if each.name in NEVER_INSTALLED.values():
                continue
            version = project["version"] if each.name in PROJECTS else pins[each.name]
            assert version in each.specifier, f"{name} needs {each}, but {version} is tested"
        modules = {module for each in packages for module in imported_by(ROOT / folder / each)}
        for module in modules - sys.stdlib_module_names - FROM_THE_VENDOR:
            sources = {*map(canonicalize_name, providers[module])}
            assert sources & {name, *(each.name for each in declared)}, f"{name} imports {module}"
        assert (ROOT / folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheels(clone):
    run("make", "wheels", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.run", cwd=clone)
    return {canonicalize_name(each.name.partition("-")[0]): each for each in clone.glob("dist/*")}


class Environment:
    """A user's virtual environment, which has torch before it has any of our wheels."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        ours = ("CORE_", "PYTHON", "TRITON_", "VIRTUAL_ENV")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self.variables |= {"PATH": f"{self.bin}:{os.defpath}", "CORE_CACHE_DIR": f"{folder}/cache"}
        run(sys.executable, "-m", "venv", folder / "venv")
        pinned = ("--constraint", ROOT / "requirements/run.txt")
        run("pip", "install", *pinned, "--no-compile", "torch", env=self.variables)
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        self._torch = self._identify_torch()

    def run(self, *command, cwd=None):
        output = run(*command, cwd=cwd or self.folder, env=self.variables)
        assert self._identify_torch() == self._torch
        return output

    def install(self, *wheels):
        """Installs with no pin on torch, so that a wheel whose requirements replace it fails."""
        self.run("pip", "install", "--no-compile", *wheels)
        self.run("pip", "check")

    def remove(self, *names):
        self.run("pip", "uninstall", "--yes", *names)

    def plugins(self, command="core"):
        """The distributions that `core plugins` shows, none of them broken."""
        listing = self.run(command, "plugins")
        assert "fix:" not in listing
        return set(re.findall(r"^\w+ \(([\w-]+) ", listing, re.M))

    def ask(self):
        """What a server logs, once it has answered a question rightly."""
        question = [{"role": "user", "content": "What is the capital of France?"}]
        request = {"messages": question, "temperature": 0, "max_tokens": 12}
        options = {"command": [self.bin / "core"], "env": self.variables}
        with serve(self.folder, SMOL, "--max-model-len", 256, **options) as server:
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=240)
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
        return server.log.read_text()

    def _identify_torch(self):
        records = (self.site.glob(f"{name}-*.dist-info/RECORD") for name in ("torch", "*triton"))
        theirs = (path for each in records for path in each if "core_llm" not in path.parent.name)
        return {path: path.stat().st_mtime_ns for path in theirs}


@pytest.fixture(scope="module")
def shared_environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("user"))


@pytest.fixture
def environment(shared_environment):
    yield shared_environment
    shared_environment.remove(*PROJECTS)


@pytest.mark.full
def test_each_wheel_holds_its_own_files_a_licence_and_its_types(clone, wheels):
    assert wheels.keys() == PROJECTS.keys()
    for name, (folder, packages) in PROJECTS.items():
        expected = set()
        for package in packages:
            files = run("git", "ls-files", cwd=clone / folder / package).splitlines()
            assert "py.typed" in files
            expected |= {f"{Path(package).name}/{file}" for file in files}
        with zipfile.ZipFile(wheels[name]) as wheel:
            held = {each for each in wheel.namelist() if not each.endswith("/")}
            (info,) = {each.partition("/")[0] for each in held if ".dist-info/" in each}
            assert wheel.read(f"{info}/licenses/LICENSE") == (clone / "LICENSE").read_bytes()
            assert b"License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA")
        native = {each for each in held if re.fullmatch(r"core_cpu/_\w+\..*\.so", each)}
        assert {each for each in held - native if not each.startswith(info)} == expected
        assert wheels[name].name.endswith("-py3-none-any.whl") == (name != "core-llm-cpu")


@pytest.mark.full
def test_the_root_wheel_serves_alone(environment, wheels):
    environment.install(wheels["core-llm"])
    assert environment.plugins() == {"core-llm"}
    log = environment.ask()
    assert "Platform reference" in log
    assert "core-llm-cpu" in log  # as the faster choice


@pytest.mark.full
def test_each_plugin_appears_when_installed_and_goes_when_removed(environment, wheels):
    names = list(PROJECTS)
    for count, name in enumerate(names, 1):
        environment.install(wheels[name])
        assert environment.plugins() == set(names[:count])
    environment.variables["CUDA_VISIBLE_DEVICES"] = ""
    assert "Platform cpu" in environment.ask()
    while len(names) > 1:
        environment.remove(name := names.pop())
        assert environment.plugins() == set(names)
        assert not (environment.site / PROJECTS[name][1][0]).exists()


@pytest.mark.full
def test_installing_from_git(environment, clone):
    environment.install(f"git+{clone.as_uri()}")
    assert environment.plugins() == {"core-llm"}
    environment.install(f"git+{clone.as_uri()}#subdirectory=plugins/quant_fp")
    assert environment.plugins() == {"core-llm", "core-llm-quant-fp"}
    assert "usage: core quantize" in environment.run("core", "quantize", "--help")


@pytest.mark.full
@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_the_images_install_step_leaves_the_base_as_it_is(environment, clone, tmp_path, platform):
    step = f"sh docker/install.sh {platform} "
    assert step in (clone / f"docker/{platform}.Dockerfile").read_text()
    before = environment.run("pip", "freeze", "--all")
    environment.variables["AITER"] = "none"
    environment.run(*step.split(), tmp_path, cwd=clone)
    assert environment.run("pip", "freeze", "--all") == before
    assert {"core-llm-triton", f"core-llm-{platform}"} < environment.plugins(tmp_path / "bin/core")
    where = environment.run(tmp_path / "bin/python", "-c", "import torch; print(torch.__file__)")
    assert where.startswith(str(environment.site))


@pytest.mark.full
def test_a_system_environment_keeps_its_own_torch_and_triton(tmp_path):
    flags = ["PLATFORM=rocm", "VENV=system", f"OVERLAY={tmp_path}", f"PYTHON={sys.executable}"]
    flags.append("AITER=none")
    done = subprocess.run(["make", "serve", *flags], cwd=ROOT, capture_output=True, text=True)
    assert "core serve: The platform rocm" in done.stderr
    (packages,) = tmp_path.glob("lib/*/site-packages")
    assert not [*packages.glob("torch*"), *packages.glob("triton*")]
    assert list(packages.glob("core_llm_rocm-*"))
    where = [tmp_path / "bin/python", "-c", "import torch; print(torch.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(sys.prefix)
