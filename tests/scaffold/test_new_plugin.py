"""`core new-plugin`."""

import re
import sys
from pathlib import Path

import pytest

from core.cli import main
from core.cli.scaffold.names import LONGEST
from tests.support.contracts import trespasses
from tests.support.packages import pip, run, run_tests, seeing

KINDS = ["model", "quant", "platform"]


def new(folder, kind="model", *flags):
    return main(["new-plugin", str(folder), "--kind", kind, *flags])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[pytest.mark.full] * (each != "model")) for each in KINDS]
)
def test_it_installs_alone_and_declares_itself_without_torch(tmp_path, kind):
    project, site = tmp_path / "my-Acme", tmp_path / "site"
    assert new(project, kind) == 0
    pip("install", "--target", site, project)
    assert {path.name for path in site.iterdir()} == {"my_acme", "my_acme-0.1.0.dist-info"}
    barred = "import sys; sys.modules['torch'] = None; from core.cli import main; main(['plugins'])"
    assert "my_acme (my-acme 0.1.0): ready" in run(sys.executable, "-c", barred, env=seeing(site))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_its_tests_untouched(tmp_path, kind):
    project, site = tmp_path / "my-Acme", tmp_path / "site"
    assert new(project, kind) == 0
    pip("install", "--target", site, project)
    assert re.search(r"^[3-9] passed in", run_tests(project, site), re.MULTILINE)


@pytest.mark.full
def test_every_kind_passes_mypy(tmp_path):
    for kind in KINDS:
        new(tmp_path / f"acme_{kind}", kind)
    run(sys.executable, "-m", "mypy", *tmp_path.glob("*/acme_*"), cwd=Path(__file__).parents[2])


def test_every_kind_passes_ruff_and_imports_only_the_public_api(tmp_path):
    for kind in KINDS:
        for name in ("z", "a" * LONGEST):
            assert new(tmp_path / kind / name, kind) == 0
            assert "\nCORE_API = 2\n" in (tmp_path / kind / name / name / "plugin.py").read_text()
    run(sys.executable, "-m", "ruff", "check", "--no-cache", tmp_path)
    run(sys.executable, "-m", "ruff", "format", "--check", "--no-cache", tmp_path)

    sources = [file.read_text() for file in tmp_path.rglob("*.py")]
    assert sources
    assert not [each for source in sources for each in trespasses(source)]


def test_an_empty_folder_is_filled_under_its_own_name_or_another(tmp_path, monkeypatch):
    (here := tmp_path / "big_fish").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.syspath_prepend(tmp_path)
    assert new(".") == 0
    assert "class BigFishForCausalLM(" in (here / "big_fish/model.py").read_text()
    assert new(tmp_path / "any thing", "quant", "--name", "tiny-float") == 0
    assert '"tiny-float"' in (tmp_path / "any thing/tiny_float/plugin.py").read_text()


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        *((each, "model", "cannot name a plugin") for each in ("3d", "a b", "a.b", "a-", "é", "")),
        ("a" * (LONGEST + 1), "model", "at most 30"),
        ("\x1b[2J", "model", r"'\x1b[2J' cannot name"),
        ("class", "model", "part of Python"),
        ("json", "quant", "part of Python"),
        ("torch", "model", "a module of that name is at"),
        ("PyYAML", "model", "an installed distribution"),
        ("core-llm-acme", "model", "reserved"),
        ("auto", "platform", "reserved"),
        ("rocm", "model", "an installed plugin"),
        ("llama", "model", "LlamaForCausalLM is already provided"),
        ("fp8", "quant", "an installed weight format"),
        ("acme", "kernel", "--kind should be 'model', 'quant' or 'platform'"),
    ],
)
def test_a_bad_name_or_kind_writes_nothing(tmp_path, capsys, name, kind, message):
    assert new(tmp_path / "out", kind, "--name", name) == 1
    assert message in capsys.readouterr().err
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("acme", "is not empty: it has pyproject.toml"),
        ("file", "exists, and is not a folder"),
        ("link", "exists, and is not a folder"),
        ("file/acme", "Not a directory"),
    ],
)
def test_nothing_is_overwritten(tmp_path, capsys, folder, message):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/pyproject.toml").write_text("mine")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    before = contents(tmp_path)
    assert new(tmp_path / folder) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_failure_midway_leaves_nothing(tmp_path, monkeypatch, capsys):
    real = Path.open

    def filling_up(path, mode="r", *arguments, **options):
        if mode == "x" and path.name == "test_model.py":
            raise OSError(28, "No space left on device")
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", filling_up)
    assert new(tmp_path / "deep/acme") == 1
    assert "No space left on device" in capsys.readouterr().err
    assert not contents(tmp_path)
