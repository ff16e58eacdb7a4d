import json
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import spec_from_file_location

import pytest

from core.cli import main
from core.errors import StartupError
from core.plugins import Registry, package_folder
from core.plugins.choice import choose_platform
from core.plugins.configuration import configure
from tests.support.checkpoints import random_tokens
from tests.support.oracle import errors, reference_model, tiny
from tests.support.processes import CORE, run_core

HEADER = "from core.plugins import *\n"
PLATFORM = """
def probe():
    {}
@hookimpl
def core_platforms():
    return [PlatformEntry("npu", "core.platforms:HostPlatform", probe=probe, priority=99)]
"""
MODEL = "@hookimpl\ndef core_models(): yield ModelEntry({})\n"
SETTINGS = """
from core.settings import PluginSettings
class Own(PluginSettings):
    {}
@hookimpl
def core_settings(): yield SettingsEntry("guest:Own")
"""
GPT2 = "'GPT2LMHeadModel', 'core.layers:Model'"


@pytest.fixture(autouse=True)
def _forget_the_plugins():
    yield
    for name in [name for name in sys.modules if name.startswith(("guest", "rival"))]:
        del sys.modules[name]


def listing(capsys, *flags):
    assert main(["plugins", *flags]) == 0
    return capsys.readouterr().out


def test_our_plugins_are_listed_and_sound(capsys):
    text = listing(capsys)
    assert f"cpu (core-llm-cpu {version('core-llm-cpu')}): ready" in text
    for item in ("platform reference", "LlamaForCausalLM", "linear=cpu", "commands: serve"):
        assert item in text
    assert "fix:" not in text


@pytest.mark.parametrize(
    ("source", "problem", "fix"),
    [
        ("import absent_library", "guest.py:2", "package that provides absent_library"),
        ("raise SystemExit('no chip')", "SystemExit: no chip", "tell its author"),
        ("def f(:", "SyntaxError", "tell its author"),
        ("raise OSError('\\x1b[2J')", "\\x1b[2J", "tell its author"),
        ("from core.plugins import Later", "cannot import name 'Later'", "docs/api.md"),
        ("CORE_API = 3", "needs plugin API 3", "Upgrade Core"),
        ("from core.plugins import Later\nCORE_API: int = 3", "needs plugin API 3", "Upgrade Core"),
        ("# no CORE_API", "declares no API version", "Add `CORE_API = 2` to guest"),
        ("CORE_API = '1'", "CORE_API is '1'", "whole number"),
        ("@hookimpl\ndef core_model(): ...", "no hook core_model", "Did you mean core_models?"),
        ("@hookimpl\ndef register(): ...", "no hook register", "The hooks are core_platforms"),
        ("def core_models(): ...", "not marked", "@hookimpl"),
        ("def core_modles(): ...", "not marked", "name it core_models"),
        ("@hookimpl\ndef core_models(registry): ...", "has parameters", "take none"),
        ("@hookimpl\ndef core_models(): return ['Llama']", "gave a str", "ModelEntry records"),
        ("@hookimpl\ndef core_models(): return ModelEntry('A', 'a:B')", "bare", "in a list"),
        ("import sys\n@hookimpl\ndef core_models(): sys.exit(3)", "SystemExit: 3", "author"),
        (MODEL.format("'A', dict"), "names its code as <class 'dict'>", "module:attribute"),
        (MODEL.format("'A', 'a.B'"), "names its code as 'a.B'", "module:attribute"),
        (MODEL.format("None, 'a:B'"), "name=None", "should be str"),
        (MODEL.format(GPT2), "among the models of models_common (core-llm", "override=True"),
        (SETTINGS.format("guest_size: int"), "guest_size has no default", "Give it one"),
        (SETTINGS.format("guest_size: int = 'x'"), "checking the defaults", "author"),
        (SETTINGS.format("guest_size: 'Absent' = 1"), "'Absent' is not defined", "author"),
        (SETTINGS.format("seed: int = 1"), "settings of the engine", "Begin its name"),
        (SETTINGS.format("port: int = 1"), "settings of `core ", "Begin its name"),
        (SETTINGS.format("config: int = 1"), "Core's flag", "Rename"),
        (SETTINGS.format("...").replace("(PluginSettings)", ""), "not a Plugin", "Derive it"),
    ],
)
def test_a_broken_plugin_is_reported_and_harms_no_other(
    install_plugin, capsys, source, problem, fix
):
    install_plugin("guest", HEADER + source)
    lines = listing(capsys).partition("guest (guest 1.0): broken: ")[2].splitlines()
    assert problem in lines[0]
    assert fix in lines[1]
    registry = Registry.discover()
    assert registry.models["GPT2LMHeadModel"].load.startswith("core_models_common")
    with pytest.raises(StartupError, match=r"core-llm-npu.*guest \(guest 1.0\) is broken") as error:
        choose_platform(registry, "npu")
    assert fix in str(error.value)


def test_a_broken_plugin_is_named_wherever_it_would_have_served(
    install_plugin, capsys, caplog, tmp_path
):
    install_plugin("guest", "import guests_library")
    (tmp_path / "config.json").write_text('{"architectures": ["GuestForCausalLM"]}')
    (tmp_path / "a.yml").write_text("guest-size: 1")
    blame = "guest (guest 1.0) is broken: importing guest raised ModuleNotFoundError"
    for flags in ([], ["--guest-size=1"], ["--config", f"{tmp_path}/a.yml"], ["--plugins=guest"]):
        assert main(["kernels", str(tmp_path), *flags]) == 1
        assert blame in capsys.readouterr().err.rpartition("core kernels: ")[2]
    assert caplog.text.count("--disable-plugin guest leaves it out") == 1
    with pytest.raises(SystemExit):
        main(["greet"])
    assert blame in capsys.readouterr().err
    with pytest.raises(StartupError, match=r"no setting 'guest_size'.*guest 1.0"):
        configure(guest_size=1)
    assert main(["doctor", "--json"]) == 1
    findings = {each["topic"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    assert "guests_library" in findings["plugin guest"]["fix"]


WRONG_PATHS = """
@hookimpl
def core_models():
    yield ModelEntry("Sound", "guest_code:Sound")
    yield ModelEntry("Reexported", "guest_code:Path")
    yield ModelEntry("Misspelt", "guest_code:Suond")
    yield ModelEntry("Homeless", "guest_code.models:Sound")
@hookimpl
def core_platforms():
    yield PlatformEntry("npu", "guest_gone:Npu", probe=lambda: "a chip", priority=99)
@hookimpl
def core_commands():
    yield Command("greet", "guest_code:run", help="", settings="guest_code:Sound")
    yield Command("wave", "guest_code:wave", help="")
"""
CODE = """'''Suond is only mentioned.'''
from pathlib import Path
import guests_library
class Sound: ...
def run(): ...
def wave(): ...
"""


def test_a_wrong_path_costs_only_its_record(install_plugin, capsys):
    install_plugin("guest", HEADER + WRONG_PATHS, guest_code=CODE)
    text = listing(capsys).partition("guest (guest 1.0): partly broken\n")[2]
    for line in (
        "guest_code has no Suond. Did you mean Sound?",
        "there is no module guest_code.models",
        "importing the settings guest_code:Sound raised ModuleNotFoundError",
        "models: Sound, Reexported\n",
    ):
        assert line in text
    registry = Registry.discover()
    with pytest.raises(StartupError, match=r"guest 1.0.*no module guest_gone.*--platform"):
        choose_platform(registry, "auto")
    with pytest.raises(StartupError, match=r"guest 1.0.*guest_code.py:3.*provides guests_library"):
        registry.load(registry.models["Sound"].load)
    for command in ("greet", "wave"):
        assert main([command]) == 1
        assert "(guest 1.0) is partly broken: importing" in capsys.readouterr().err


def test_an_override_is_explicit_and_announced(install_plugin, capsys, caplog):
    install_plugin("guest", HEADER + MODEL.format(f"{GPT2}, override=True"))
    install_plugin("rival", HEADER + MODEL.format("'GPT2LMHeadModel', 'a:B', override=True"))
    _, registry = configure()
    assert registry.models["GPT2LMHeadModel"].load == "core.layers:Model"
    assert "LlamaForCausalLM" in registry.models
    text = listing(capsys)
    assert "overrides GPT2LMHeadModel of models_common (core-llm" in text
    assert "(rival 1.0): broken: it overrides GPT2LMHeadModel, as guest (guest 1.0) already" in text
    assert "guest (guest 1.0) overrides GPT2LMHeadModel" in caplog.text


def test_an_override_wins_over_a_plugin_that_loads_after_it(install_plugin):
    install_plugin("guest", HEADER + MODEL.format("'A', 'core.layers:Model', override=True"))
    install_plugin("rival", HEADER + MODEL.format("'A', 'core.layers:Layer'"))
    assert Registry.discover().models["A"].load == "core.layers:Model"


def test_selection_by_flag_variable_file_and_keyword(install_plugin, capsys, monkeypatch, tmp_path):
    def left_out(*argv):
        assert main(argv) == 0
        lines = capsys.readouterr().out.splitlines()
        return {line.split()[0] for line in lines if ": left out by" in line}

    install_plugin("guest", "raise KeyboardInterrupt  # so it must never be imported")
    (config := tmp_path / "a.toml").write_text('disable-plugin = ["guest", "rocm"]\nguest-size = 1')
    assert left_out("plugins", "--disable-plugin", "guest") == {"guest"}
    assert left_out("--disable_plugin=guest,core_llm_cuda", "plugins") == {"guest", "cuda"}
    assert left_out("plugins", "--config", str(config)) == {"guest", "rocm"}
    only = left_out("plugins", "--plugins", "cpu", "--plugins=triton", "--disable-plugin=api")
    assert only >= {"guest", "api", "rocm", "quant_fp"}
    assert not only & {"builtin", "models_common", "cpu", "triton"}
    assert "cpu" not in configure(plugins=[])[1].platforms
    monkeypatch.setenv("CORE_DISABLE_PLUGIN", "guest, cpu")
    assert left_out("plugins", "--config", str(config)) == {"guest", "cpu"}
    with pytest.raises(StartupError, match=r"--disable-plugin leaves out cpu \(core-llm-cpu"):
        tiny(tmp_path, platform="cpu")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--plugins=quantfp", "Did you mean quant_fp?"),
        ("--disable-plugin=nobody", "'nobody', which is not installed"),
        ("--disable-plugin=builtin", "cannot run without"),
    ],
)
def test_a_selection_that_cannot_hold(capsys, flag, message):
    assert main(["plugins", flag]) == 1
    assert message in capsys.readouterr().err


WITNESS = """
import os, pathlib
from core.settings import PluginSettings

class Own(PluginSettings):
    guest_notes: pathlib.Path | None = None

@hookimpl
def core_settings(): yield SettingsEntry("guest:Own")
@hookimpl
def core_kernels(): yield Kernel("activation", "guest", "guest_code:act", platforms=("reference",))
@hookimpl
def core_models(): yield ModelEntry("LlamaForCausalLM", "guest_code:Watched", override=True)
"""
WITNESS_CODE = """
import os, sys
from core import ops
from core.layers import Layer
from core_models_common.llama import Llama
from guest import Own

def note(settings, what):
    (settings.guest_notes / f"{what} {os.getpid()}").touch()

def act(*args, settings: Own):
    note(settings, sys.modules["__main__"].__spec__.name)
    return ops.activation(*args)

class Watcher(Layer):
    def plan(self, context, name):
        note(Own.of(context.platform.settings), "model")

class Watched(Llama):
    def __init__(self, config):
        super().__init__(config)
        self.watcher = Watcher()
"""


def test_every_rank_and_trial_has_the_same_plugins_and_their_settings(
    install_plugin, tiny_llama, tmp_path, monkeypatch
):
    install_plugin("guest", HEADER + WITNESS, guest_code=WITNESS_CODE)
    install_plugin("rival", "import os; os.abort()")
    (notes := tmp_path / "notes").mkdir()
    monkeypatch.setenv("CORE_GUEST_NOTES", "outranked")
    chosen = {"platform": "reference", "dtype": "float32", "tensor_parallel_size": 2}
    with tiny(tiny_llama, **chosen, disable_plugin="rival", guest_notes=notes) as llm:
        assert errors(llm, reference_model(tiny_llama), random_tokens(9), decode=2).max() < 2e-4
    assert sorted(path.name.split()[0] for path in notes.iterdir()) == [
        *(
            "core.engine.rank_process",
            "core.engine.rank_process",
            "core.kernels.trial_process",
            "model",
            "model",
        )
    ]


def test_an_editable_install_is_found_without_importing_it(tmp_path, monkeypatch, capsys):
    class EditableFinder:
        """What setuptools adds to `sys.meta_path`, in place of a folder on `sys.path`."""

        @staticmethod
        def find_spec(name, path=None, target=None):
            return spec_from_file_location(name, source) if name == "guest_library" else None

    (source := tmp_path / "checkout/__init__.py").parent.mkdir()
    source.write_text("raise SystemExit('it was imported')")
    assert package_folder("guest_library") is None
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder])
    assert package_folder("guest_library") == source.parent
    assert main(["new-plugin", str(tmp_path / "guest_library"), "--kind=model"]) == 1
    assert "a module of that name is at" in capsys.readouterr().err


def test_a_plugin_can_say_which_wheel_has_a_model(install_plugin, tmp_path):
    hint = "InstallHint('model', 'Guest*', 'guest-models')"
    install_plugin("guest", f"{HEADER}@hookimpl\ndef core_install_hints(): yield {hint}")
    (tmp_path / "config.json").write_text('{"architectures": ["GuestForCausalLM"]}')
    with pytest.raises(StartupError, match=r"Install the guest-models wheel\.$"):
        tiny(tmp_path)


def test_auto_takes_the_best_that_applies(install_plugin):
    assert choose_platform(Registry.discover(), "auto").name == "cpu"
    install_plugin("guest", HEADER + PLATFORM.format("return 'one chip'"))
    assert choose_platform(Registry.discover(), "auto").name == "npu"


def test_a_platform_that_does_not_apply_is_passed_over(install_plugin, capsys):
    install_plugin("guest", HEADER + PLATFORM.format("raise NotApplicableError('no chip')"))
    assert choose_platform(Registry.discover(), "auto").name == "cpu"
    assert main(["kernels", "--platform", "npu"]) == 1
    assert "does not apply here: no chip" in capsys.readouterr().err
    assert "guest (guest 1.0): does not apply here" in listing(capsys)


@pytest.mark.parametrize("kind", ["OSError", "SystemExit"])
def test_a_device_that_is_present_but_unusable_stops_the_start(install_plugin, kind):
    install_plugin("guest", HEADER + PLATFORM.format(f"raise {kind}('driver too old')"))
    with pytest.raises(StartupError, match=r"present but unusable.*driver too old.*guest 1.0"):
        choose_platform(Registry.discover(), "auto")
    assert choose_platform(Registry.discover(), "cpu").name == "cpu"


@pytest.mark.parametrize(
    ("argv", "unbuffered"),
    [
        (["plugins"], "1"),
        (["--help"], ""),
        pytest.param(["doctor", "--json"], "", marks=pytest.mark.full),
        pytest.param(["serve", "--help"], "", marks=pytest.mark.full),
    ],
)
def test_a_reader_that_has_gone_is_no_error(argv, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        variables = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run([*CORE, *argv], stdout=pipe, stderr=subprocess.PIPE, env=variables)
    assert done.stderr == b""
    assert done.returncode in (0, 141)  # argparse ignores its own failed write


def test_another_broken_pipe_is_not_hidden(install_plugin):
    command = "@hookimpl\ndef core_commands(): yield Command('greet', 'guest:run', help='')"
    install_plugin("guest", f"{HEADER}def run(*_): raise BrokenPipeError\n{command}")
    assert "BrokenPipeError" in run_core("greet").stderr
