"""The public API: its page against the code, and the contract that holds plugins to it."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.support import api, api_check, api_page
from tests.support.contracts import trespasses


def test_the_page_is_current():
    assert api_page.PAGE.read_text() == api_page.render(), "run `make docs`"


def test_the_page_lists_what_python_finds():
    """It is written from the source, so here the running modules are the oracle."""
    sections = re.findall(r"## `(.+)`\n(?s:.*?)```text\n((?s:.*?))```", api_page.PAGE.read_text())
    assert [name for name, _ in sections] == [*api.MODULES]
    for name, text in sections:
        module = import_module(name)
        shown = re.findall(r"^(?:@\S+ )*(?:class |(?:async )?def )?(\w+)", text, re.M)
        assert all(hasattr(module, each) for each in shown)
        assert set(getattr(module, "__all__", ())) <= set(shown)


OLD = """
class Spec(Struct):
    def __init__(self, width, bias=False): ...
    kind: Literal['a', 'b']
class Pair(NamedTuple):
    def __init__(self, x, y): ...
class Base(ABC):
    def read(self, name: str | None, *, row: int = 0) -> Tensor: ...
@op(Spec)
def linear(x) -> tuple[int, int]: ...
"""
ABSTRACT = "class Base(ABC):\n    @abstractmethod\n    def write(self): ..."


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("def read", "def fetch", "m.Base.read: public object was removed"),
        ("    kind:", "    sort:", "m.Spec.kind: public object was removed"),
        ("width, bias=False", "width, heads=0, bias=False", "parameter was moved (bias)"),
        ("width, bias=False", "width, bias=False, *, heads", "added as required (heads)"),
        ("bias=False", "bias=True", "default was changed (bias)"),
        ("row: int", "line: int", "parameter was removed (row)"),
        ("'a', 'b'", "'a'", "m.Spec.kind: was Literal"),
        ("str | None", "str", "name took str | None"),
        ("-> Tensor", "-> Tensor | None", "returned Tensor"),
        ("tuple[int, int]", "tuple[int, int, int]", "returned tuple[int, int],"),
        ("def read", "async def read", "was plain, and is async"),
        ("@op(Spec)", "@op(Other)", "was @op(Spec)"),
        ("Spec(Struct)", "Spec(Other)", "no longer derives from Struct"),
        ("class Base(ABC):", ABSTRACT, "subclasses must now define write"),
        ("x, y", "x, y, z=0", "cannot be unpacked"),
    ],
)
def test_a_breaking_change_is_found(old, new, found):
    assert found in "\n".join(api_check.breaks({"m": OLD}, {"m": OLD.replace(old, new)}))


def test_growth_breaks_nothing_and_is_listed():
    new = OLD.replace("bias=False", "bias=False, heads=0").replace("'b'", "'b', 'c'")
    new = (
        new.replace("row: int", "row: int | None").replace("int, int", "int, ...")
        + "def rope(): ..."
    )
    assert api_check.breaks({"m": OLD}, {"m": new}) == []
    assert api_check.additions({"m": OLD}, {"m": new}) == ["m.Spec.__init__(heads)", "m.rope"]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from core.layers import Linear\nimport core.ops as o, core_cpu.abi\no.rope.spec", []),
        ("from core import log, LLM\nlog.size(1)\n'core.settings:Settings'", []),
        ("metric = 'core:restarts'", []),
        ("from core.layers.linear import Linear", ["core.layers.linear.Linear"]),
        ("def f():\n from core.errors import difflib", ["core.errors.difflib"]),
        ("from core import pulse", ["core.pulse"]),
        ("import core.engine.start", ["core.engine.start"]),
        ("from core import log as l\nl.logging", ["core.log.logging"]),
        ("import core\ncore.layers.layer", ["core.layers.layer"]),
        ("load = 'core.cli.plan:run'", ["core.cli.plan.run"]),
    ],
)
def test_the_contract_goes_by_name(source, found):
    assert [name for _, name in trespasses(source)] == found


@pytest.mark.full
def test_import_linter_fails_on_a_private_name(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/__init__.py").write_text("from core.plugins.hooks import Hooks")
    (tmp_path / "pyproject.toml").write_text(
        '[tool.importlinter]\nroot_package = "acme"\n'
        'contract_types = ["public: tests.support.contracts.PublicApi"]\n'
        'contracts = [{name = "API", type = "public", folders = ["acme"]}]'
    )
    linter = f"{sys.prefix}/bin/lint-imports"
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "COLUMNS": "200"}
    done = subprocess.run([linter], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "acme/__init__.py:1: core.plugins.hooks.Hooks is not in docs/api.md" in done.stdout
