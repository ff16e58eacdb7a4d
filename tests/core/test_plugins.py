import sys

import pytest

from core.cli import main
from core.errors import StartupError
from core.plugins import Registry
from core.plugins.choice import choose_platform

HEADER = "from core.plugins import *\n"
PLATFORM = """
def probe():
    {}
@hookimpl
def core_platforms():
    return [PlatformEntry("npu", "nowhere:Npu", probe=probe, priority=99)]
"""


@pytest.fixture(autouse=True)
def _forget_the_plugin():
    yield
    sys.modules.pop("guest", None)


def test_our_plugins_are_listed(capsys):
    assert main(["plugins"]) == 0
    listing = capsys.readouterr().out
    assert "cpu (core-llm-cpu 0.1.0): ready" in listing
    for item in ("platform reference", "LlamaForCausalLM", "linear=cpu", "commands: serve"):
        assert item in listing


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent_library", "ModuleNotFoundError"),
        ("@hookimpl\ndef core_model(): ...", "Did you mean core_models?"),
        ("@hookimpl\ndef core_models(): return ['Llama']", "must return ModelEntry"),
        ("@hookimpl\ndef core_models(): yield ModelEntry('GPT2LMHeadModel', 'a:B')", "already"),
    ],
)
def test_a_broken_plugin_is_reported_and_harms_no_other(install_plugin, capsys, source, reason):
    install_plugin("guest", HEADER + source)
    main(["plugins"])
    assert reason in capsys.readouterr().out.partition("guest (guest 1.0): broken: ")[2]
    registry = Registry.discover()
    assert registry.models["GPT2LMHeadModel"].load.startswith("core_models_common")
    with pytest.raises(StartupError, match=r"core-llm-npu.*plugin guest .* is broken"):
        choose_platform(registry, "npu")


def test_auto_takes_the_best_that_applies(install_plugin):
    assert choose_platform(Registry.discover(), "auto").name == "cpu"
    install_plugin("guest", HEADER + PLATFORM.format("return 'one chip'"))
    assert choose_platform(Registry.discover(), "auto").name == "npu"


def test_a_platform_that_does_not_apply_is_passed_over(install_plugin, capsys):
    install_plugin("guest", HEADER + PLATFORM.format("raise NotApplicableError('no chip')"))
    assert choose_platform(Registry.discover(), "auto").name == "cpu"
    assert main(["kernels", "--platform", "npu"]) == 1
    assert "does not apply here: no chip" in capsys.readouterr().err
    main(["plugins"])
    assert "guest (guest 1.0): does not apply here" in capsys.readouterr().out


def test_a_device_that_is_present_but_unusable_stops_the_start(install_plugin):
    install_plugin("guest", HEADER + PLATFORM.format("raise OSError('driver too old')"))
    with pytest.raises(StartupError, match=r"present but unusable.*driver too old"):
        choose_platform(Registry.discover(), "auto")
    assert choose_platform(Registry.discover(), "cpu").name == "cpu"
